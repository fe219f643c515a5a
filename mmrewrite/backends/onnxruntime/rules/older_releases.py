"""Stand in for the kernels that older releases of ONNX Runtime lack, or get wrong."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from mmrewrite.core.registry import Body
from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.builder import Value, arange, maximum, minimum, stack
from mmrewrite.onnx.builder.replacement import NodeBuilder, replace_nodes
from mmrewrite.onnx.graphs import attribute, constant
from mmrewrite.onnx.releases import Limits, Release

_KINDS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
_REDUCTIONS = (*(f"Reduce{kind}" for kind in _KINDS), "ArgMax", "ArgMin")


def where_release(needs_it: Callable[[Release], bool], *op_types: str) -> Callable[[Body], Body]:
    """Like `node_rule`, but only if the oldest release that the file is for `needs_it`."""

    def declare(rule: Body) -> Body:
        @GRAPH_REWRITERS.register_pass("onnx", "onnxruntime", order=890)  # before dtypes are fitted
        @functools.wraps(rule)
        def run(rewriter: GraphRewriter, model: ir.Model) -> int:
            release = Limits.in_config(rewriter.cfg).oldest
            return replace_nodes(model, op_types, rule) if needs_it(release) else 0

        return rule

    return declare


@where_release(lambda release: release.is_before("1.32"), *_REDUCTIONS)
def count_axes_from_the_front(g: NodeBuilder, x: Value, axes: Value | None = None) -> Any:
    """The reduction of an empty tensor, such as no boxes, ignores a negative axis."""
    if not x.ndim or all(x.dims):
        return None
    if g.replaced.op_type.startswith("Arg"):
        axis = attribute(g.replaced, "axis", 0)
        return g.again(x, axis=axis + x.ndim, dtype=torch.int64) if axis < 0 else None
    given = None if axes is None else constant(axes.onnx, x.ndim)
    if given is None or not (given < 0).any():
        return None
    return g.again(x, g.constant((given % x.ndim).tolist()))


@where_release(lambda release: release.is_before("1.31"), "TopK")
def top_k_of_no_rows(g: NodeBuilder, x: Value, k: Value) -> list[Value] | None:
    """TopK kills the process if there are no rows, unless k is 0. Then reshape to no rows of k."""
    axis = attribute(g.replaced, "axis", -1) % max(x.ndim, 1)
    if all(size for dim, size in enumerate(x.dims) if dim != axis):
        return None
    has_rows = g.op("Size", x, dtype=torch.int64, ndim=0) > 0
    shape = [k.reshape() if dim == axis else x.size(dim) for dim in range(x.ndim)]
    found = g.again(x, k * has_rows.long(), dtype=[x.dtype, torch.int64])
    return [value.reshape(*shape) for value in found]


@where_release(lambda release: not release.has("com.microsoft::FusedMatMul", "double"), "MatMul")
def keep_float64_products_unfused(g: NodeBuilder, a: Value, b: Value) -> Any:
    """Loading fuses a transpose into a product that has no float64. Sum(a) = a prevents that."""
    if a.dtype is not torch.float64:
        return None
    return g.again(*(v if v.onnx.is_initializer() else g.op("Sum", v) for v in (a, b)))


@where_release(lambda release: release.is_before("1.31"), "Sigmoid")
def keep_float64_silu_unfused(g: NodeBuilder, x: Value) -> Any:
    """Likewise, x * sigmoid(x) is fused into a QuickGelu that has no float64."""
    return g.op("Sum", g.again(x)) if x.dtype is torch.float64 else None


@where_release(lambda release: not release.has("Cos", "double"), "Cos")
def cosine_by_sine(g: NodeBuilder, x: Value) -> Value | None:
    """cos x = 1 - 2 sin²(x / 2). Halving is exact, where x + pi / 2 would round a large x."""
    if x.dtype is not torch.float64:
        return None
    sine = (x * 0.5).sin()
    return 1 - 2 * sine * sine


@where_release(lambda release: not release.has("DeformConv"), "DeformConv")
def deform_conv_by_sampling(
    g: NodeBuilder,
    x: Value,
    weight: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
) -> Value | None:
    """y = weight @ (mask * x sampled at each tap's shifted place) + bias, with zeros outside x."""
    if weight.ndim != 4:
        return None
    node, dtype = g.replaced, torch.promote_types(x.dtype, torch.float32)
    x, offset = (v.shaped(v.dims or [None] * 4) for v in (x, offset))
    (batch, channels, *size), (filters, inner, *kernel) = x.shape, weight.shape
    places, taps = [offset.size(2), offset.size(3)], kernel[0] * kernel[1]
    groups, offset_groups = attribute(node, "group", 1), attribute(node, "offset_group", 1)
    images, rows = batch * offset_groups, taps * places[0]
    shifts = offset.to(dtype).reshape(images, *kernel, 2, *places)

    def coordinates(axis: int) -> Value:
        """Along height or width, from -1 to 1: [images, *kernel, *places]."""
        stride, dilation = (attribute(node, key, (1, 1))[axis] for key in ("strides", "dilations"))
        tap = (arange(kernel[axis]) * dilation).reshape(-1, *[1] * (3 - axis))
        start = (arange(places[axis]) * stride).reshape(-1, *[1] * (1 - axis))
        pixel = (tap + start - attribute(node, "pads", (0, 0))[axis]).to(dtype)
        scaled = (2 * (pixel + shifts.take(3, axis)) + 1) / size[axis] - 1
        return minimum(maximum(scaled, -4.0), 4.0)  # outside any image, and safe to round

    grid = stack([coordinates(1), coordinates(0)], -1).reshape(images, rows, places[1], 2)
    sampled = g.op(
        "GridSample", x.to(dtype).reshape(images, channels // offset_groups, *size), grid
    )
    if mask is not None:
        sampled = sampled * mask.to(dtype).reshape(images, 1, rows, places[1])
    columns = sampled.reshape(batch, groups, inner * taps, places[0] * places[1])
    matrix = weight.to(dtype).reshape(groups, filters // groups, inner * taps)
    y = (matrix @ columns).reshape(batch, filters, *places)
    result: Value = y if bias is None else y + bias.to(dtype).reshape(-1, 1, 1)
    return result.to(x.dtype)
