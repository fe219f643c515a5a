"""Avoid the ONNX operators that OpenVINO's reader lacks, or reads as something else."""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite.graph import GRAPH_REWRITERS
from mmrewrite.onnx.builder import Builder, Value, constant, full, loop, maximum, sort
from mmrewrite.onnx.builder.replacement import NodeBuilder, replace_nodes
from mmrewrite.rules.operators.common import INF, at_least_1d, positions, translation
from mmrewrite.rules.operators.fourier import inverse_real_transform
from mmrewrite.rules.operators.resizing import resample


@translation("_fft_c2r", backend="openvino", numbers="complex")
def two_sided_inverse_transform(g: Builder, *args: Any) -> Any:
    """Its one-sided inverse DFT has one axis fewer than ONNX's."""
    return inverse_real_transform(g, *args)


@translation("_upsample_bilinear2d_aa.default _upsample_bicubic2d_aa.default", backend="openvino")
def antialiasing_by_taps(g: Builder, x: Any, *args: Any) -> Any:
    """It ignores Resize's `antialias`."""
    return resample(g, x, *args)


@translation("sort.stable", backend="openvino", when=lambda call: bool(call.stable))
def sort_with_ties_in_order(
    g: Builder, x: Value, dim: int = -1, descending: bool = False, **_: Any
) -> Any:
    """Its TopK puts ties in any order, so sort again by rank * n + position, which has none.

    Where that key would overflow 32 bits, the rank is taken one digit at a time, the lowest first.
    """
    x = at_least_1d(x)
    n = x.size(dim)
    values, index = sort(x, dim, descending)
    later, earlier = values.slice(dim, 1), values.slice(dim, 0, -1)
    rises = (later != earlier) & ~(later.isnan() & earlier.isnan())
    ranks = rises.long().pad(dim, 1, 0).slice(dim, 0, n).cumsum(dim)
    base = (2**31 - 1) // maximum(n, 1)

    def by_digit(_: Any, order: Value, rest: Value) -> list[Value]:
        moves = sort((rest % base * n + positions(x, dim)).shaped(x.dims), dim)[1]
        return [order.gather(dim, moves), (rest / base).gather(dim, moves)]

    state = [positions(x, dim).expand_as(x), ranks.scatter(dim, index, ranks)]
    if isinstance(n, int) and n <= base:
        order = by_digit(0, *state)[0]
    else:
        order = loop(31, by_digit, *state, until=lambda _, rest: ~rest.any())[0]
    return x.gather(dim, order), order


def _extreme_of_halves(g: NodeBuilder, x: Value, axes: Value | None = None) -> Any:
    return g.again(x * 0.5, axes) * 2 if x.dtype is torch.float32 else None


@GRAPH_REWRITERS.register_pass("onnx", "openvino", order=950)
def infinite_extremes(rewriter: Any, model: Any) -> int:
    """max(x) = 2 max(x / 2). Its maximum of a row that is masked with -inf is the lowest float."""
    return replace_nodes(model, ("ReduceMax", "ReduceMin"), _extreme_of_halves)


def _equals_infinity(g: NodeBuilder, x: Value) -> Any:
    above, below = (
        g.replaced.attributes.get_int(f"detect_{s}", 1) for s in ("positive", "negative")
    )
    return (x.abs() if above and below else x if above else -x) == INF if above or below else None


@GRAPH_REWRITERS.register_pass("onnx", "openvino", order=950)
def compare_with_infinity(rewriter: Any, model: Any) -> int:
    """Its IsInf is always false once it is fused with the node before."""
    return replace_nodes(model, ("IsInf",), _equals_infinity)


def _nothing_gathered(g: NodeBuilder, x: Value, index: Value) -> Any:
    shape = g.replaced.outputs[0].shape
    is_empty = 0 in index.dims and shape is not None and shape.is_static()
    return full(list(shape), 0, x.dtype) if is_empty else None


@GRAPH_REWRITERS.register_pass("onnx", "openvino", order=950)
def gather_nothing(rewriter: Any, model: Any) -> int:
    """Its Gather kills the process if the indices are empty at every call."""
    return replace_nodes(model, ("Gather",), _nothing_gathered)


def _unique_of_padded(g: NodeBuilder, x: Value) -> Any:
    if "axis" in g.replaced.attributes or (x.ndim and all(x.dims)):
        return None
    x = x.reshape(-1)
    padded = x.pad(0, 0, constant(x.size(0) == 0).long())
    results = g.again(padded, dtype=[x.dtype, *[torch.int64] * 3])
    return [result.slice(0, 0, x.size(0)) for result in results]


@GRAPH_REWRITERS.register_pass("onnx", "openvino", order=950)
def unique_of_nothing(rewriter: Any, model: Any) -> int:
    """Give an empty Unique one element, and drop it again. With none, its results are garbage."""
    return replace_nodes(model, ("Unique",), _unique_of_padded)


@GRAPH_REWRITERS.register_pass("onnx", "openvino", order=900)
def plain_transforms(rewriter: Any, model: Any) -> int:
    """Leave only two-sided DFTs along axis 1: rfft(x) = fft(x)[: n // 2 + 1].

    It ignores the `axis` input, and its one-sided DFT takes the last axis, of 1, for data.
    """
    nodes = [node for node in model.graph.all_nodes() if node.op_type == "DFT"]
    if not nodes:
        return 0
    import onnx_ir as ir

    changes = 0
    for node in nodes:
        shape = node.inputs[0].shape or node.outputs[0].shape
        inverse, onesided = (node.attributes.get_int(name, 0) for name in ("inverse", "onesided"))
        if shape is not None and not (inverse and onesided):
            tape = ir.tape.Tape()
            result = _transform(tape, node, len(shape), rewriter.opset)
            ir.convenience.replace_nodes_and_values(
                node.graph, node, [node], tape.nodes, node.outputs, [result]
            )
            changes += 1
    return changes


def _transform(tape: Any, node: Any, rank: int, opset: int) -> Any:
    import onnx_ir as ir

    def vector(number: int) -> Any:
        return tape.op("Constant", [], {"value_ints": [number]})

    x, length, given = (*node.inputs, None, None)[:3]
    axis = node.attributes.get_int("axis", 1 if opset < 20 else -2)
    axis = axis if given is None else int(ir.convenience.get_const_tensor(given).numpy())
    order = list(range(rank))
    order[1], order[axis] = order[axis], order[1]
    inputs = [tape.op("Transpose", [x], {"perm": order}), length]
    inputs += [tape.op("Constant", [], {"value_int": 1})] if opset >= 20 else []
    z = tape.op("DFT", inputs, {"inverse": node.attributes.get_int("inverse", 0)})
    if node.attributes.get_int("onesided", 0):
        half = tape.op("Div", [tape.op("Gather", [tape.op("Shape", [z]), vector(1)]), vector(2)])
        z = tape.op("Slice", [z, vector(0), tape.op("Add", [half, vector(1)]), vector(1)])
    return tape.op("Transpose", [z], {"perm": order})
