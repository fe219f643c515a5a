"""Put quantized layers in the forms that XNNPACK has integer kernels for."""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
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
from mmrewrite.backends.programs import report_integer_layers

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed

_INTEGER_OPERATORS = (
    "convolution.default", "linear.default", "add.Tensor", "max_pool2d.default",
    "quantize_per_tensor.default", "dequantize_per_tensor.default",
)  # fmt: skip
_IMAGE = 4  # a tensor of this rank may be held channels-last, and is moved back after its DQ


def with_integer_layers(program: ExportedProgram) -> ExportedProgram:
    """Return the program with Q and DQ. A layer that has no integer kernel gets float weights."""
    editor = ProgramEditor(program)
    lower_quantizers(editor)
    layers, count = integer_layers(editor)
    for layer in (layer for layer in layers if layer.target is aten.linear.default):
        x: Any = layer.args[0]
        if (x.meta["val"].ndim == _IMAGE or not ends_in_q(layer)) and (grid := grid_of(x)):
            _quantize_at_run_time(editor, layer, grid)
    report_integer_layers("ExecuTorch", len(layers), count)
    return editor.finish()


def keep_others_in_float(partitioner: Any) -> None:
    """Any operator between DQ and Q would get an integer kernel, most of which need equal grids."""
    for name, config in partitioner.target_partitioner_configs.items():
        if name not in _INTEGER_OPERATORS:
            config.set_enabled_precision_types([ConfigPrecisionType.FP32])


def _quantize_at_run_time(editor: ProgramEditor, layer: Node, grid: Grid) -> None:
    """x W' = [x, least, most] [W, 0, 0]'

    The only kernel from int8 to float spreads a grid of its own over each row. With the ends of our
    grid in every row, it finds that one.
    """
    arguments: Any = layer.args
    x, weight = arguments[:2]
    if x.meta["val"].ndim == _IMAGE:
        x, users = editor.call(layer, aten.unsqueeze.default, x, 0), list(layer.users)
        layer.meta["val"] = layer.meta["val"].unsqueeze(0)
        result = editor.call(layer.next, aten.flatten.using_ints, layer, 0, 1)
        for user in users:
            user.replace_input_with(layer, result)
    ends = [end for end in grid.ends if end]  # its grid always holds zero
    for end in ends:
        x = editor.call(layer, aten.constant_pad_nd.default, x, [0, 1], end)
    kind, eps = (grid.least, grid.most, grid.dtype), torch.finfo(torch.float32).tiny
    chosen = editor.call(layer, decomposed.choose_qparams.tensor, x, *kind[:2], eps, grid.dtype)
    found = [editor.call(layer, operator.getitem, chosen, index) for index in range(2)]
    x = editor.call(layer, decomposed.quantize_per_tensor.tensor, x, *found, *kind)
    layer.update_arg(
        0, editor.call(layer, decomposed.dequantize_per_tensor.tensor, x, *found, *kind)
    )
    wider = editor.constant(F.pad(editor.value(weight.args[0]), (0, len(ends))))
    layer.update_arg(1, editor.call(layer, DQ_CHANNELS, wider, *weight.args[1:]))
