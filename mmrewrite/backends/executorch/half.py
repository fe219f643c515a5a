"""Run the layers that have weights in float16, with the activations and additions between them."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg
from torch.nn.utils.fusion import fuse_conv_bn_weights

from mmrewrite.backends.program_editing import ProgramEditor

aten = torch.ops.aten

_CONVOLUTIONS = (aten.conv1d.default, aten.conv1d.padding, aten.conv2d.default, aten.conv2d.padding)
_LAYERS = (*_CONVOLUTIONS, aten.conv_transpose2d.input, aten.linear.default)
_BETWEEN = (
    aten.relu.default, aten.relu6.default, aten.hardtanh.default, aten.leaky_relu.default,
    aten.hardswish.default, aten.silu.default, aten.gelu.default, aten.sigmoid.default,
    aten.add.Tensor, aten.cat.default, aten.max_pool2d.default,
)  # fmt: skip


def in_half(program: ExportedProgram) -> ExportedProgram:
    """Return the program with float16 weights. Its inputs and outputs keep their types."""
    editor = ProgramEditor(program)
    for norm in editor.calls(aten._native_batch_norm_legit_no_training.default):
        _fold_norm(editor, norm)
    halves: dict[Node, Node] = {}  # by the float32 value that each stands for

    def half_of(at: Node, x: Node) -> Node:
        if x not in halves and x.meta["val"].is_floating_point():
            value = editor.value(x)
            is_stored = value is not None
            halves[x] = (
                editor.constant(value.half()) if is_stored else _cast(editor, at, x, torch.half)
            )
        return halves.get(x, x)

    results: set[Node] = set()
    for node in editor.calls(*_LAYERS, *_BETWEEN, aten.embedding.default):
        if node.target in _BETWEEN:
            converts = results.issuperset(node.all_input_nodes)
        else:
            converts = _fits(editor.value(node.args[node.target in _LAYERS]))
        if converts and node.meta["val"].dtype == torch.float32:
            args, kwargs = map_arg((node.args, node.kwargs), lambda x, at=node: half_of(at, x))  # type: ignore[misc]
            half = editor.call(node, node.target, *args, **kwargs)
            results.add(single := _cast(editor, node, half, torch.float32))
            halves[single] = half
            editor.replace(node, single)
    return editor.finish()


def _fits(weight: torch.Tensor | None) -> bool:
    return weight is not None and bool(weight.half().isfinite().all())


def _cast(editor: ProgramEditor, at: Node, x: Node, dtype: torch.dtype) -> Node:
    return editor.call(at, aten._to_copy.default, x, dtype=dtype)


def _fold_norm(editor: ProgramEditor, norm: Node) -> None:
    """XNNPACK folds a BatchNorm only into a convolution of its type, and after the rounding."""
    arguments: Any = norm.args
    conv, *statistics, _, eps = arguments
    if conv.target not in _CONVOLUTIONS or len(conv.users) > 1:
        return
    given = [*(*conv.args, None)[1:3], *statistics]
    values = [editor.value(each) for each in given]
    if any(value is None and each is not None for value, each in zip(values, given, strict=True)):
        return
    if conv.meta["val"].ndim == values[0].ndim and all(user.args[1] == 0 for user in norm.users):
        weight, bias, gain, shift, mean, variance = values
        folded = fuse_conv_bn_weights(weight, bias, mean, variance, eps, gain, shift)
        conv.args = (conv.args[0], *map(editor.constant, folded), *conv.args[3:])
        for user in list(norm.users):
            editor.replace(user, conv)
        norm.graph.erase_node(norm)
