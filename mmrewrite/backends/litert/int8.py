"""Put quantized layers in the forms that LiteRT's converter makes integer kernels of."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.export import ExportedProgram
from torch.fx import Node

from mmrewrite.backends.program_editing import ProgramEditor
from mmrewrite.backends.program_int8 import (
    DQ_CHANNELS,
    Grid,
    ends_in_q,
    grid_of,
    integer_layers,
    lower_quantizers,
)

aten = torch.ops.aten

_Q_CHANNELS = torch.ops.quantized_decomposed.quantize_per_channel.default


def with_integer_layers(program: ExportedProgram) -> tuple[ExportedProgram, int]:
    """Return the program with Q and DQ, and the number of its quantized layers."""
    editor = ProgramEditor(program)
    lower_quantizers(editor)
    layers, count = integer_layers(editor)
    for layer in layers:
        arguments: Any = layer.args
        x, weight = arguments[:2]
        values, grids = editor.value(weight), weight.args[1:]
        if not ends_in_q(layer) and (grid := grid_of(x)):
            layer.update_arg(0, _with_ends(editor, layer, x, grid))
            values = F.pad(values, (0, len(grid.ends)))
        # The converter takes a weight's grid from a Q on its float values.
        steps = editor.call(layer, _Q_CHANNELS, editor.constant(values), *grids)
        layer.update_arg(1, editor.call(layer, DQ_CHANNELS, steps, *grids))
    return editor.finish(), count


def _with_ends(editor: ProgramEditor, at: Node, x: Node, grid: Grid) -> Node:
    """x W' = [x, least, most] [W, 0, 0]'

    The only kernel with int8 weights and a float result spreads a grid of its own over each row.
    With the ends of our grid in every row, it finds that one.
    """
    ends = torch.tensor(grid.ends).expand(*x.meta["val"].shape[:-1], -1)
    return editor.call(at, aten.cat.default, [x, editor.constant(ends)], -1)
