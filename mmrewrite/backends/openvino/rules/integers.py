"""Exact integer arithmetic on OpenVINO, whose CPU kernels hold every integer in 32 bits.

It adds, subtracts, multiplies, compares and scatters exactly. It divides and reduces in float32,
which is wrong above 2**24, and it saturates 8-bit results where PyTorch wraps them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from mmrewrite.onnx import graphs
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.builder import (
    Builder,
    Value,
    arange,
    constant,
    loop,
    maximum,
    minimum,
    where,
)
from mmrewrite.onnx.builder.replacement import NodeBuilder
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.graph import node_rule
from mmrewrite.rules.operators.arithmetic import operands
from mmrewrite.rules.operators.bits import SHIFTS, shifts_left
from mmrewrite.rules.operators.common import clamp, decomposition, static, translation
from mmrewrite.torch_compat.operators import run_composite

EXACT_IN_FLOAT = 2**24
_INT32 = torch.iinfo(torch.int32)
_REDUCTIONS = {
    "ReduceSum": ("add", 0),
    "ReduceProd": ("mul", 1),
    "ReduceMax": ("max", _INT32.min),
    "ReduceMin": ("min", _INT32.max),
}


def _is_small(x: Value) -> bool:
    known = graphs.constant(x.onnx)
    return known is not None and bool((abs(known.astype(float)) <= EXACT_IN_FLOAT).all())


def exact_divmod(a: Value, b: Value, floors: bool) -> tuple[Value, Value]:
    """a = q b + r, where r has the sign of b if it `floors`, and else that of a.

    The first quotient is off by up to 2**8. What it leaves is small enough to divide within 1.
    """
    q = a / b
    q = q + (a - q * b) / b
    r = a - q * b
    crossed = (r.sign() * (b if floors else a).sign() < 0).to(a.dtype)
    step = crossed * r.sign() * b.sign()
    return q + step, r - step * b


def _modulo(g: NodeBuilder, a: Value, b: Value) -> Value:
    return exact_divmod(a, b, floors=not g.replaced.attributes.get_int("fmod", 0))[1]


def _counts_few_flags(x: Value) -> bool:
    return graphs.holds_flags(x.onnx) and (not static(*x.dims) or x.numel() <= EXACT_IN_FLOAT)


def _reduce(g: NodeBuilder, x: Value, axes: Value | None = None) -> Value | None:
    """Scatter each element to its place in the result. The inexact node gives only the shapes."""
    if _counts_few_flags(x):
        return None
    mode, neutral = _REDUCTIONS[g.replaced.op_type]
    kept = g.again(x, axes, keepdims=1)
    places = _reshape_as(g, arange(g.op("Size", kept, dtype=torch.int64)), kept)
    index, terms, kept = (v.reshape(-1) for v in (places.expand_as(x), x, kept))
    result = constant(neutral, x.dtype).expand_as(kept).scatter(0, index, terms, mode)
    return _reshape_as(g, result, g.again(x, axes))


def _reshape_as(g: NodeBuilder, x: Value, other: Value) -> Any:
    return g.op("Reshape", x, g.op("Shape", other, dtype=torch.int64), allowzero=1)


def _multiply_matrices(g: NodeBuilder, a: Value, b: Value) -> Value | None:
    """Add up the outer products one by one, on the calls for which float32 is too narrow."""
    if not (a.ndim and b.ndim):
        return None
    left, right = a if a.ndim > 1 else a.unsqueeze(0), b if b.ndim > 1 else b.unsqueeze(1)
    bound = left.to(torch.float32).abs() @ right.to(torch.float32).abs()
    is_wide = (bound.amax() >= EXACT_IN_FLOAT).to(a.dtype)

    def add_term(k: Value, total: Value) -> list[Value]:
        return [total + left.take(-1, k).unsqueeze(-1) * right.take(-2, k).unsqueeze(-2)]

    (total,) = loop(is_wide * left.size(-1), add_term, (left @ right) * (1 - is_wide))
    total = total if a.ndim > 1 else total.squeeze(-2)
    return total if b.ndim > 1 else total.squeeze(-1)


def _pad(g: NodeBuilder, x: Value, pads: Value, fill: Value | None = None, *axes: Any) -> Any:
    """pad(x, fill) = pad(x - fill, 0) + fill"""
    if fill is None or _is_small(fill):
        return None
    return g.again(x - fill, pads, constant(0, x.dtype), *axes) + fill


def _range(g: NodeBuilder, start: Value, stop: Value, step: Value) -> Any:
    """It counts the elements from the rounded bounds."""
    return (
        None if _is_small(start) else g.again(constant(0, start.dtype), stop - start, step) + start
    )


def _select(g: NodeBuilder, condition: Value, yes: Value, no: Value) -> Any:
    """It fuses a Where with the logic before it, all in float32, unless a cast parts them."""
    return g.again(condition.to(torch.int32) > 0, yes, no, dtype=yes.dtype)


def _clip(g: NodeBuilder, x: Value, low: Value | None = None, high: Value | None = None) -> Any:
    if all(bound is None or _is_small(bound) for bound in (low, high)):
        return None
    if low is None:
        return minimum(x, high)
    x = maximum(x, low)
    return x if high is None else clamp(x, high=high)  # it would fuse a Min into a Clip again


_EXACT: dict[str, Callable[..., Value | None]] = {
    "Div": lambda g, a, b: exact_divmod(a, b, floors=False)[0],
    "Mod": _modulo,
    "MatMul": _multiply_matrices,
    "Pad": _pad,
    "Range": _range,
    "Clip": _clip,
    "Where": _select,
    **dict.fromkeys(_REDUCTIONS, _reduce),
}
_WIDENED = (
    "Add",
    "Sub",
    "Mul",
    "Neg",
    "Abs",
    "Div",
    "Mod",
    "MatMul",
    "ScatterElements",
    *_REDUCTIONS,
)


@node_rule(*_EXACT, *_WIDENED, backend="openvino", order=940)
def exact_integers(g: NodeBuilder, *inputs: Any) -> Any:
    """Compute the integer nodes that it rounds or saturates from those that it doesn't."""
    op_type = g.replaced.op_type
    dtype = inputs[op_type == "Where"].dtype
    exact = _EXACT.get(op_type)
    if dtype in (torch.int32, torch.int64):
        return exact(g, *inputs) if exact else None
    if dtype in (torch.uint8, torch.int8, torch.int16) and op_type in _WIDENED:
        wide = [x.to(torch.int32) if x is not None and x.dtype is dtype else x for x in inputs]
        result = exact(g, *wide) if exact else None
        return (g.again(*wide) if result is None else result).to(dtype)
    return None


@node_rule("Cast", backend="openvino", order=945)
def wrap_int16(g: NodeBuilder, x: Value) -> Value | None:
    """It holds an int16 in 32 bits, so a cast to that doesn't wrap as one to 8 bits does."""
    is_narrowed = g.replaced.attributes.get_int("to") == ir.DataType.INT16
    if not is_narrowed or x.dtype not in (torch.int32, torch.int64):
        return None
    wrapped: Value = ((x & 0xFFFF) ^ 0x8000) - 0x8000
    return wrapped.to(torch.int16)


def _is_long_or_varies(call: OperatorCall) -> bool:
    return not (isinstance(call.other, int) and 0 <= call.other < 7)


@translation(SHIFTS, backend="openvino", when=_is_long_or_varies)
def shift_by_arithmetic(g: Builder, x: Any, count: Any) -> Value:
    """x << n = x 2**n and x >> n = x // 2**n, in two halves as 2**31 doesn't fit."""
    x, count = (value.long() for value in operands(g, x, count))
    count = where(count < 0, 32, minimum(count, 32))
    powers = constant([2**n for n in range(17)])
    first = minimum(count, 16)
    for factor in (powers.take(0, first), powers.take(0, count - first)):
        x = x * factor if shifts_left(g.call) else x // factor
    return x


def _has_integers(call: OperatorCall) -> bool:
    return not any(x.is_floating_point() or x.is_complex() for x in call.tensors)


@decomposition("einsum", backend="openvino", when=_has_integers)
def einsum_by_products(call: OperatorCall, *args: Any, **kwargs: Any) -> Any:
    """Its Einsum sums integers in float32. PyTorch's own is made of matrix products."""
    return run_composite(call.op, *args, **kwargs)
