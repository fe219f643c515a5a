"""A quantized model's rounding as the `quantized_decomposed` operators that PT2E writes.

fake_quantize(x) = DQ(Q(x)), and fake_quantize(W) = DQ(int8 W). Every grid is int8: one of uint8
has its zero point moved by 128. As in ONNX, a tensor is then quantized once.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from mmrewrite.backends.program_editing import ProgramEditor
from mmrewrite.torch_compat.fx_nodes import nodes_of
from mmrewrite.torch_compat.quantized import define_decomposed_operators

define_decomposed_operators()

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed
Q, DQ = decomposed.quantize_per_tensor.default, decomposed.dequantize_per_tensor.default
DQ_CHANNELS = decomposed.dequantize_per_channel.default

_PER_CHANNEL = aten.fake_quantize_per_channel_affine.default
_ROUNDINGS = (aten.fake_quantize_per_tensor_affine.tensor_qparams, _PER_CHANNEL)
_CONVOLUTIONS = (aten.conv1d.default, aten.conv1d.padding, aten.conv2d.default, aten.conv2d.padding)
_LAYERS = (*_CONVOLUTIONS, aten.conv3d.default, aten.conv3d.padding, aten.linear.default)
_LEAST, _MOST = -128, 127


class Grid(NamedTuple):
    """The arguments of a Q or a DQ after its input."""

    scale: float
    zero_point: int
    least: int = _LEAST
    most: int = _MOST
    dtype: torch.dtype = torch.int8

    @property
    def ends(self) -> tuple[float, float]:
        """The least and the greatest value on the grid."""
        scale, zero = self.scale, self.zero_point
        return (self.least - zero) * scale, (self.most - zero) * scale


def grid_of(node: Any, target: object = DQ) -> Grid | None:
    """Return the grid of `node`, if it is a call of `target`."""
    is_call = isinstance(node, Node) and node.target is target
    return Grid(*node.args[1:]) if is_call else None


def has_quantizers(program: ExportedProgram) -> bool:
    """Whether there is anything for `lower_quantizers` to do."""
    return bool(nodes_of(program.graph_module, _ROUNDINGS))


def lower_quantizers(editor: ProgramEditor) -> None:
    """Write each rounding as Q and DQ, with a DQ for each reader.

    A convolution becomes Q(conv(DQ(x), DQ(W), b)). A linear layer's result is not quantized.
    """
    for node in editor.calls(*_ROUNDINGS):
        editor.replace(node, _lowered(editor, node))
    for node in editor.calls(aten.max_pool2d.default):
        if grid := grid_of(node.args[0]):  # an integer kernel keeps its input's grid
            pooled = editor.call(node, node.target, *node.args, **node.kwargs)
            editor.replace(node, _rounded(editor, node, pooled, grid))
    _quantize_once(editor)
    for node in editor.calls(DQ):
        for user in sorted(node.users)[1:]:
            user.replace_input_with(node, editor.call(node, DQ, *node.args))


def integer_layers(editor: ProgramEditor) -> tuple[list[Node], int]:
    """Return the layers that XNNPACK has integer kernels for, and the number of quantized ones.

    The others get their weights in float, as does every other reader of a stored tensor.
    """
    quantized = [node for node in editor.calls(*_LAYERS) if _has_integer_weight(editor, node)]
    layers = [layer for layer in quantized if _has_integer_kernel(editor, layer)]
    for node in editor.calls(DQ, DQ_CHANNELS):
        others = [user for user in node.users if user not in layers or user.args[1] is not node]
        if others and (value := editor.value(node)) is not None:
            stored = editor.constant(value)
            for user in others:
                user.replace_input_with(node, stored)
    return layers, len(quantized)


def ends_in_q(node: Node) -> bool:
    """Whether the result is only quantized, at once or after a ReLU that the kernel applies."""
    users = list(node.users)
    if [user.target for user in users] == [aten.relu.default]:
        users = list(users[0].users)
    return [user.target for user in users] == [Q]


def _has_integer_weight(editor: ProgramEditor, layer: Node) -> bool:
    weight: Any = layer.args[1]
    return weight.target is DQ_CHANNELS and weight.args[0] in editor.weights()


def _has_integer_kernel(editor: ProgramEditor, layer: Node) -> bool:
    arguments: Any = layer.args
    x, weight, bias = arguments[0], arguments[1], (*arguments, None)[2]
    is_batched = x.meta["val"].ndim == weight.meta["val"].ndim
    is_convolution = layer.target in _CONVOLUTIONS and is_batched and ends_in_q(layer)
    return (
        (is_convolution or layer.target is aten.linear.default)
        and grid_of(x) is not None
        and editor.value(x) is None
        and (bias is None or bias in editor.weights())
        and weight.args[3] == 0
        and not editor.value(weight.args[2]).any()
    )


def _rounded(editor: ProgramEditor, at: Node, x: Node, grid: Grid) -> Node:
    return editor.call(at, DQ, editor.call(at, Q, x, *grid), *grid)


def _lowered(editor: ProgramEditor, node: Node) -> Node:
    arguments: Any = node.args
    x, scale, zero, *axis, low, high = arguments
    scales, zeros = editor.value(scale), editor.value(zero)
    if scales is None or zeros is None or high - low != _MOST - _LEAST:
        return _in_float(editor, node)
    zeros = zeros + (_LEAST - low)
    if (weight := editor.value(x)) is None:
        if axis:
            return _in_float(editor, node)
        return _rounded(editor, node, x, Grid(scales.item(), int(zeros)))
    shape = [-1 if [dim] == axis else 1 for dim in range(weight.ndim)]
    steps = (weight / scales.reshape(shape)).round() + zeros.reshape(shape)
    stored = editor.constant(steps.clamp(_LEAST, _MOST).to(torch.int8))
    if not axis:
        return editor.call(node, DQ, stored, *Grid(scales.item(), int(zeros)))
    grids = editor.constant(scales.float()), editor.constant(zeros.long())
    least = max(_LEAST, min(-_MOST, int(steps.min())))  # some kernels rely on a symmetric range
    return editor.call(node, DQ_CHANNELS, stored, *grids, *axis, least, _MOST, torch.int8)


def _in_float(editor: ProgramEditor, node: Node) -> Node:
    """Round with float arithmetic: in a branch or loop, or on a grid that no kernel has."""
    arguments: Any = node.args
    x, scale, zero, *axis, low, high = arguments
    shape = [-1 if [dim] == axis else 1 for dim in range(x.meta["val"].ndim)]
    zero = editor.call(node, aten._to_copy.default, zero, dtype=torch.float32)
    scale, zero = (editor.call(node, aten.reshape.default, each, shape) for each in (scale, zero))
    for target, *operands in (
        (aten.div.Tensor, scale),
        (aten.round.default,),
        (aten.add.Tensor, zero),
        (aten.clamp.default, low, high),
        (aten.sub.Tensor, zero),
        (aten.mul.Tensor, scale),
    ):
        x = editor.call(node, target, x, *operands)
    return x  # type: ignore[no-any-return]


def _quantize_once(editor: ProgramEditor) -> None:
    """relu(DQ(q)) = DQ(q) if the grid lies within its bounds, Q(DQ(q)) = q, and Q(x) is shared."""
    made: dict[tuple[Any, ...], Node] = {}
    for node in editor.calls():
        source: Any = node.args[0] if node.args else None
        grid = grid_of(source)
        if grid and _changes_nothing(node, grid):
            editor.replace(node, source)
        elif grid and grid_of(node, Q) == grid:
            editor.replace(node, source.args[0])
        elif node.target in (Q, DQ):
            first = made.setdefault((node.target, *node.args), node)
            if first is not node:
                editor.replace(node, first)


def _changes_nothing(node: Node, grid: Grid) -> bool:
    least, most = grid.ends
    slack = grid.scale / 1000  # 255 * (6 / 255) may round to just over 6
    if node.target is aten.hardtanh.default and len(node.args) == 3:
        bounds: Any = node.args[1:]
        return bool(bounds[0] - slack <= least and most <= bounds[1] + slack)
    if node.target is aten.relu6.default:
        return least >= 0 and most <= 6 + slack
    is_copy = node.target is aten.clone.default and not node.kwargs
    return is_copy or (node.target is aten.relu.default and least >= 0)
