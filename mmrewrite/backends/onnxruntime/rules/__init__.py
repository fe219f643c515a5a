"""Avoid the kernels of ONNX Runtime that lose precision."""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.builder import Value
from mmrewrite.onnx.builder.replacement import NodeBuilder
from mmrewrite.onnx.graphs import attribute, holds_flags, scalar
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
