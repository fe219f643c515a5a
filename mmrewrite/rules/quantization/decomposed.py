"""The operators of `torch.ops.quantized_decomposed`, which PT2E writes, as ONNX's Q and DQ.

Stock leaves out the limits of a grid narrower than its type, and has no form with tensors.
"""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite.onnx.builder import Builder, Value, constant, maximum, minimum
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import along, translation
from mmrewrite.torch_compat.quantized import define_decomposed_operators

define_decomposed_operators()


def _targets(name: str) -> str:
    forms = ("per_tensor.default", "per_tensor.tensor", "per_channel.default")
    return " ".join(f"quantized_decomposed::{name}_{form}" for form in forms)


def _grid(call: OperatorCall, scale: Any, zero: Any) -> tuple[Value, Value, int | None]:
    """Return the scale, the zero point, and the axis along which they vary, if they do."""
    axis, zero = call.arguments.get("axis"), 0 if zero is None else zero
    scale, zero = constant(scale, torch.float32), constant(zero, call.dtype)
    if axis is None:
        return scale.reshape() if scale.ndim else scale, zero.reshape() if zero.ndim else zero, None
    return scale, zero if zero.ndim else zero.expand_as(scale), axis


def _along(values: Value, axis: int | None, x: Value) -> Value:
    return (values if axis is None else along(values, axis, x.ndim)).to(torch.float32)


def _is_8_bit(call: OperatorCall) -> bool:
    return call.dtype in (torch.int8, torch.uint8)


@translation(_targets("quantize"))
def quantize_linear(g: Builder, x: Value, scale: Any, zero: Any, *_: Any) -> Value:
    """Narrower limits come after the Q, which a runtime can then fuse with the layer before it."""
    call, x = g.call, x.to(torch.float32)
    scale, zero, axis = _grid(call, scale, zero)
    if _is_8_bit(call):
        y = g.op("QuantizeLinear", x, scale, zero, axis=axis, dtype=call.dtype)
    else:
        y = (x / _along(scale, axis, x)).round() + _along(zero, axis, x)
    kind, limits = torch.iinfo(call.dtype), (call.quant_min, call.quant_max)
    if _is_8_bit(call) and limits == (kind.min, kind.max):
        return y  # type: ignore[no-any-return]
    return g.op("Clip", y, *(constant(end, y.dtype) for end in limits))  # type: ignore[no-any-return]


@translation(_targets("dequantize"))
def dequantize_linear(g: Builder, x: Value, scale: Any, zero: Any, *_: Any, **__: Any) -> Value:
    scale, zero, axis = _grid(g.call, scale, zero)
    if _is_8_bit(g.call):
        return g.op("DequantizeLinear", x, scale, zero, axis=axis, dtype=torch.float32)  # type: ignore[no-any-return]
    return (x.to(torch.float32) - _along(zero, axis, x)) * _along(scale, axis, x)  # type: ignore[no-any-return]


@translation("quantized_decomposed::choose_qparams.tensor")
def affine_grid_of(g: Builder, x: Value, low: int, high: int, eps: float, *_: Any) -> list[Value]:
    """The grid that spans the values and zero, as a `MinMaxObserver` works it out."""
    least, most = minimum(x.amin(), 0), maximum(x.amax(), 0)
    scale = maximum((most - least) / float(high - low), eps)
    zero = minimum(maximum(low - (least / scale).round(), low), high)
    return [scale.reshape(1), zero.reshape(1)]
