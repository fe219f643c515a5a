"""Avoid the kernels of ONNX Runtime that lose precision, and those that an older release lacks."""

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
from mmrewrite.onnx.graphs import attribute, holds_flags, scalar
from mmrewrite.onnx.releases import Limits
from mmrewrite.rules.graph import node_rule

SHORT = 32  # up to this length, the error is that of any float32 transform


def _length_of(node: ir.Node, x: Value) -> int | None:
    """The length of a DFT, or of an STFT's frames, if it is fixed."""
    inputs = [*node.inputs, None, None, None]
    if node.op_type == "STFT":
        return None if (length := scalar(inputs[3])) is None else int(length)
    if inputs[1] is not None:
        return None if (length := scalar(inputs[1])) is None else int(length)
    axis = attribute(node, "axis") if inputs[2] is None else scalar(inputs[2])
    if axis is None or not x.ndim or (attribute(node, "inverse") and attribute(node, "onesided")):
        return None
    return x.dims[int(axis)]


@node_rule("DFT", "STFT", backend="onnxruntime", order=950)
def transforms_in_float64(g: NodeBuilder, x: Value, *rest: Value | None) -> Any:
    """Unless n is a power of two, it uses the angles pi k² / n, which float32 can't hold.

    The error is then about n / 10⁷ of the spectrum's scale.
    """
    n = _length_of(g.replaced, x)
    if x.dtype is not torch.float32 or (n is not None and (n <= SHORT or n.bit_count() == 1)):
        return None
    wide = [v.to(torch.float64) if v is not None and v.dtype is x.dtype else v for v in (x, *rest)]
    return g.again(*wide).to(x.dtype)


@node_rule("ReduceSum", backend="onnxruntime", order=950)
@node_rule("ReduceSum", backend="tensorrt", order=950)
def exact_integer_sums(g: NodeBuilder, x: Value, axes: Value | None = None) -> Value | None:
    """sum(x) = 2**26 sum(high) + sum(low). It adds int64 in float64, which ends at 2**53."""
    if x.dtype is not torch.int64 or holds_flags(x.onnx):
        return None
    high = x / 2**26  # of integers, this truncates
    return g.again(high, axes) * 2**26 + g.again(x - high * 2**26, axes)


def without_kernel(op_type: str, dtype: str | None = None) -> Callable[[Body], Body]:
    """Like `node_rule`, where the oldest release that the file is for lacks this kernel."""

    def declare(rule: Body) -> Body:
        @GRAPH_REWRITERS.register_pass("onnx", "onnxruntime", order=890)  # before dtypes are fitted
        @functools.wraps(rule)
        def run(rewriter: GraphRewriter, model: ir.Model) -> int:
            has_it = Limits.in_config(rewriter.cfg).oldest.has(op_type, dtype)
            return 0 if has_it else replace_nodes(model, [op_type], rule)

        return rule

    return declare


@without_kernel("Cos", "double")
def cosine_by_sine(g: NodeBuilder, x: Value) -> Value | None:
    """cos x = 1 - 2 sin²(x / 2). Halving is exact, where x + pi / 2 would round a large x."""
    if x.dtype is not torch.float64:
        return None
    sine = (x * 0.5).sin()
    return 1 - 2 * sine * sine


@without_kernel("DeformConv")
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
