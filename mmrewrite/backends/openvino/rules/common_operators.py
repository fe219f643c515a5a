"""Avoid the ONNX operators that OpenVINO's reader lacks, or reads as something else."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.builder import Builder, Value, constant, full, loop, maximum, sort, where
from mmrewrite.onnx.builder.replacement import NodeBuilder
from mmrewrite.onnx.graphs import (
    attribute,
    find_nodes,
    insert,
    made_by,
    operands,
    scalar,
    substitute,
    tidy,
)
from mmrewrite.rules.graph import node_rule
from mmrewrite.rules.operators.common import INF, at_least_1d, is_float, positions, translation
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


@node_rule("ReduceMax", "ReduceMin", backend="openvino", order=950)
def infinite_extremes(g: NodeBuilder, x: Value, axes: Value | None = None) -> Any:
    """max(x) = 2 max(x / 2). Its maximum of a row that is masked with -inf is the lowest float."""
    return g.again(x * 0.5, axes) * 2 if x.dtype is torch.float32 else None


@node_rule("IsInf", backend="openvino", order=950)
def compare_with_infinity(g: NodeBuilder, x: Value) -> Any:
    """Its IsInf is always false once it is fused with the node before."""
    above, below = (
        g.replaced.attributes.get_int(f"detect_{s}", 1) for s in ("positive", "negative")
    )
    return (x.abs() if above and below else x if above else -x) == INF if above or below else None


@node_rule("IsNaN", backend="openvino", order=950)
def compare_with_itself(g: NodeBuilder, x: Value) -> Any:
    """Its IsNaN can be true of every number once it is fused, as in `nan_to_num` of a product."""
    return None if made_by(x.onnx, "Softmax") else x != x  # attention is matched with its IsNaN


@translation("erf.default", backend="openvino", when=is_float)
def erf_near_zero(g: Builder, x: Value) -> Value:
    """erf(x) = 2 (x - x³/3 + ...) / √π. Its kernel is off by up to 1e-7, however small x is."""
    return where(x.abs() < 0.02, x * (1 - x * x / 3) * (2 / math.sqrt(math.pi)), g.stock(x))


@node_rule("MaxPool", backend="openvino", order=950)
def drop_windows_in_padding(g: NodeBuilder, x: Value) -> Any:
    """With `ceil_mode`, it keeps a last window that starts beyond the input."""
    node, kernel = g.replaced, attribute(g.replaced, "kernel_shape")
    rank = len(kernel)
    strides, pads = attribute(node, "strides", [1] * rank), attribute(node, "pads", [0] * 2 * rank)
    axes = [i for i in range(rank) if pads[rank + i] + strides[i] > kernel[i]]
    if not (axes and attribute(node, "ceil_mode")):
        return None
    x = x.shaped(x.dims or [None] * (rank + 2))
    results = g.again(x, dtype=[x.dtype, torch.int64][: len(node.outputs)])
    for i in axes:
        count = (x.size(2 + i) + pads[i] + strides[i] - 1) // strides[i]
        results = [each.slice(2 + i, 0, count) for each in results]
    return results


@node_rule("NonMaxSuppression", backend="openvino", order=950)
def suppress_above_threshold(g: NodeBuilder, *inputs: Value | None) -> Any:
    """It also suppresses at an overlap that equals the threshold, so give it the next float."""
    boxes, scores, most, iou, floor = (*inputs, None, None, None)[:5]
    threshold = 0.0 if iou is None else scalar(iou.onnx)
    if most is None or threshold is None:
        return None
    above = max(np.nextafter(np.float32(threshold), np.float32(2)), np.finfo(np.float32).tiny)
    raised = constant([float(above)], torch.float32)
    return g.again(boxes, scores, most, raised, floor, dtype=torch.int64, ndim=2)


@node_rule("Gather", backend="openvino", order=950)
def gather_nothing(g: NodeBuilder, x: Value, index: Value) -> Any:
    """Its Gather kills the process if the indices are empty at every call."""
    shape = g.replaced.outputs[0].shape
    if 0 not in index.dims or shape is None or not shape.is_static():
        return None
    return full(list(shape), 0, x.dtype)


@node_rule("Unique", backend="openvino", order=950)
def unique_of_nothing(g: NodeBuilder, x: Value) -> Any:
    """Give an empty Unique one element, and drop it again. With none, its results are garbage."""
    if "axis" in g.replaced.attributes or (x.ndim and all(x.dims)):
        return None
    x = x.reshape(-1)
    padded = x.pad(0, 0, constant(x.size(0) == 0).long())
    results = g.again(padded, dtype=[x.dtype, *[torch.int64] * 3])
    return [result.slice(0, 0, x.size(0)) for result in results]


@GRAPH_REWRITERS.register_pass("onnx", "openvino", order=900)
def plain_transforms(rewriter: GraphRewriter, model: ir.Model) -> int:
    """Leave only two-sided DFTs along axis 1: rfft(x) = fft(x)[: n // 2 + 1].

    It ignores the `axis` input, and its one-sided DFT takes the last axis, of 1, for data.
    """
    changes = 0
    for node in find_nodes(model, "DFT"):
        shape = operands(node)[0].shape or node.outputs[0].shape
        if shape is not None and not (attribute(node, "inverse") and attribute(node, "onesided")):
            substitute(node.outputs[0], _transform(node, len(shape), rewriter.opset))
            changes += 1
    if changes:
        tidy(model)
    return changes


def _transform(node: ir.Node, rank: int, opset: Any) -> ir.Value:
    add = functools.partial(insert, node)
    x, length, given = (*node.inputs, None, None)[:3]
    axis = attribute(node, "axis", 1 if opset < 20 else -2) if given is None else scalar(given)
    if axis is None:
        raise NotImplementedError("OpenVINO can't take a DFT along an axis that varies.")
    order = list(range(rank))
    order[1], order[int(axis)] = order[int(axis)], order[1]
    inputs = [add("Transpose", x, perm=order), length]
    inputs += [add("Constant", value_int=1)] if opset >= 20 else []
    z = add("DFT", *inputs, inverse=attribute(node, "inverse", 0))
    if attribute(node, "onesided"):
        half = add("Div", add("Gather", add("Shape", z), [1]), [2])
        z = add("Slice", z, [0], add("Add", half, [1]), [1])
    return add("Transpose", z, perm=order)
