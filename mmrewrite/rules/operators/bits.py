"""Shifts, and whatever reads the bits of a number. ONNX has no cast that keeps the bits."""

from __future__ import annotations

import math
from typing import Any

import torch

from mmrewrite.onnx.builder import Builder, Value, constant, maximum, where
from mmrewrite.onnx.builder.value import broadcast
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.arithmetic import is_negative, operands, with_sign
from mmrewrite.rules.operators.common import INF, NAN, clamp, translation


def _shifted(x: Value, count: Any, direction: str) -> Value:
    """A logical shift of an int64. BitShift takes only unsigned integers."""
    unsigned = (constant(v, torch.int64).to(torch.uint64) for v in (x, count))
    return broadcast("BitShift", *unsigned, direction=direction).long()


SHIFTS = (
    "bitwise_left_shift bitwise_right_shift __lshift__.Tensor __rshift__.Tensor "
    "__lshift__.Scalar __rshift__.Scalar"
)


def shifts_left(call: OperatorCall) -> bool:
    return "left" in call.op.name() or "lshift" in call.op.name()


@translation(SHIFTS)
def arithmetic_shift(g: Builder, x: Any, count: Any) -> Value:
    """Stock makes uint8 signed, and doesn't shift everything out when the count is too large."""
    width, left = 8 * g.dtype.itemsize, shifts_left(g.call)
    if isinstance(count, int) and 0 <= count < min(width - 1, 31):
        x = constant(x, g.dtype)
        return x * 2**count if left else x // 2**count
    x, count = (value.long() for value in operands(g, x, count))
    fits = (count >= 0) & (count < width)
    if left:
        return where(fits, _shifted(x, count & 63, "LEFT"), 0)
    fill = -(x < 0).long()
    return where(fits, _shifted(x ^ fill, count & 63, "RIGHT") ^ fill, fill)


def _exponent(magnitude: Value) -> Value:
    """The e for which 2**e <= magnitude < 2**(e + 1). The logarithm can be off by one."""
    guess = clamp((magnitude.log() / math.log(2)).floor(), -1074, 1023)
    scaled = magnitude / 2.0**guess
    return guess + (scaled >= 2).double() - (scaled < 1).double()


def _format(dtype: torch.dtype) -> tuple[int, int]:
    """The bits of the fraction, and the smallest exponent of a normal number."""
    info = torch.finfo(dtype)
    return -round(math.log2(info.eps)), round(math.log2(info.smallest_normal))


@translation("frexp.Tensor")
def mantissa_and_exponent(g: Builder, x: Value) -> Any:
    x = x.double()
    ordinary = (x != 0) & (x.abs() < INF)
    exponent = _exponent(where(ordinary, x.abs(), 0.5))
    return x / 2.0**exponent * 0.5, exponent + 1


@translation("nextafter")
def next_float(g: Builder, x: Value, target: Value) -> Value:
    digits, lowest = _format(g.dtype)
    largest = torch.finfo(g.dtype).max
    x, target = (value.double() for value in operands(g, x, target))
    size = clamp(x.abs(), high=largest)
    exponent = maximum(_exponent(size), lowest)
    inwards = ((target < x) == (x > 0)) & (x != 0)
    finer = inwards & (size == 2.0**exponent) & (exponent > lowest)  # below a power of two
    moved = x + with_sign(2.0 ** (exponent - digits - finer.double()), target < x)
    moved = where(x.isinf(), with_sign(size, x < 0), moved)
    return where(x == target, target, where(target.isnan(), NAN, moved))


def _bits_of(x: Value) -> Value:
    """The bits of each element, at the low end of an int64."""
    width = 8 * x.dtype.itemsize
    if not x.dtype.is_floating_point:
        return x.long() if width == 64 else x.long() & (2**width - 1)
    digits, lowest = _format(x.dtype)
    wide = x.double()
    size = where(wide.abs() < INF, wide.abs(), 0)
    exponent = maximum(_exponent(size), lowest)
    bits = (size / 2.0**exponent * 2.0**digits).long() + (exponent - lowest).long() * 2**digits
    infinity = 2 ** (width - 1) - 2**digits
    bits = where(wide.isinf(), infinity, where(wide.isnan(), infinity + 2 ** (digits - 1), bits))
    return bits | _shifted(is_negative(wide).long(), width - 1, "LEFT")


def _from_bits(bits: Value, dtype: torch.dtype) -> Value:
    width = 8 * dtype.itemsize
    if dtype is torch.bool:
        return (bits & 255) != 0
    if not dtype.is_floating_point:
        return bits.to(dtype)
    digits, lowest = _format(dtype)
    all_ones = 2 ** (width - 1 - digits) - 1
    field, fraction = _shifted(bits, digits, "RIGHT") & all_ones, bits & (2**digits - 1)
    mantissa = fraction.double() / 2.0**digits + (field > 0).double()
    size = mantissa * 2.0 ** (maximum(field, 1) + (lowest - 1)).double()
    size = where(field == all_ones, where(fraction == 0, INF, NAN), size)
    return with_sign(size, (_shifted(bits, width - 1, "RIGHT") & 1) == 1)


def _is_ieee(call: OperatorCall) -> bool:
    return all(t.itemsize > 1 or not t.is_floating_point for t in (call.input.dtype, call.dtype))


@translation("view.dtype view_copy.dtype", when=_is_ieee)
def reinterpret(g: Builder, x: Value, dtype: torch.dtype) -> Value:
    """Take the numbers apart into bits, regroup these little-endian, and put numbers together."""
    if x.dtype is dtype:
        return x
    if x.dtype.is_floating_point or dtype.is_floating_point:
        g.note("Every NaN has the same bits here: its sign and payload are lost.")
    old, new = 8 * x.dtype.itemsize, 8 * dtype.itemsize
    bits, (*front, last) = _bits_of(x), x.shape or [1]
    if old > new:
        parts = _shifted(bits.unsqueeze(-1), list(range(0, old, new)), "RIGHT")
        bits = parts.reshape(*front, last * (old // new))
    elif old < new:
        parts = bits.reshape(*front, last // (new // old), new // old)
        bits = parts.take(-1, 0)
        for index in range(1, new // old):
            bits = bits | _shifted(parts.take(-1, index), index * old, "LEFT")
    return _from_bits(bits, dtype)
