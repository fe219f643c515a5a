"""Elementwise arithmetic that stock export lacks, or gets wrong at the edges."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from mmrewrite.onnx.builder import Builder, Value, constant, loop, maximum, minimum, where
from mmrewrite.onnx.builder.value import broadcast, emit
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import INF, NAN, aten, clamp, decomposition, translation


def operands(g: Builder, *values: Any) -> list[Value]:
    """Promote to the result's dtype, or to float32 where torch computes in that."""
    narrow = g.dtype.is_floating_point and g.dtype.itemsize < 4
    return [constant(value, g.dtype).to(torch.float32 if narrow else g.dtype) for value in values]


def is_negative(x: Value) -> Value:
    """The sign bit: true of -0.0 as well."""
    return (x < 0) | (1 / x < 0) if x.dtype.is_floating_point else x.long() < 0


def with_sign(magnitude: Value, negative: Value) -> Value:
    """A product keeps the sign of zero, which ONNX Runtime's Where loses."""
    return magnitude * (1 - 2 * negative.to(magnitude.dtype))


def two_product(a: Value, b: Value) -> tuple[Value, Value]:
    """Dekker's product in float32: a b = product + error, exactly."""

    def halves(x: Value) -> tuple[Value, Value]:
        scaled = x * (2**12 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    product, (a_high, a_low), (b_high, b_low) = a * b, halves(a), halves(b)
    return product, (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low


def log_one_plus(x: Value) -> Value:
    """log(u) for u = 1 + x, corrected by what rounding u lost."""
    u = x + 1
    lost = ((u - 1) - x) / u
    return u.log() - where(lost.isnan(), 0, lost)


def log_add_exp(a: Value, b: Value, base: float = math.e) -> Value:
    gap = where(a == b, 0, (a - b).abs())  # inf - inf is NaN
    return maximum(a, b) + log_one_plus((gap * -math.log(base)).exp()) / math.log(base)


def angle_of(y: Value, x: Value) -> Value:
    """atan2. The first quadrant's angle is mirrored by the signs of x and y, zeros included."""
    rise, run = y.abs(), x.abs()
    ratio = where(rise == run, (rise > 0).to(y.dtype), rise / run)
    angle = emit("Atan", ratio)
    return with_sign(where(is_negative(x), math.pi - angle, angle), is_negative(y))


def length_of(a: Value, b: Value) -> Value:
    """hypot, without overflow in the squares."""
    a, b = a.abs(), b.abs()
    large, small = where(a > b, a, b), where(a > b, b, a)
    ratio = where(large == small, 1, small / large)
    return where((a == INF) | (b == INF), INF, large * (1 + ratio * ratio).sqrt())


@translation("atan2")
def atan2_with_signs(g: Builder, y: Value, x: Value) -> Value:
    """Stock gives -pi for (0, -1), and 0 for NaN and for two infinities."""
    return angle_of(*operands(g, y, x))


@translation("hypot")
def hypotenuse(g: Builder, a: Value, b: Value) -> Value:
    return length_of(*operands(g, a, b))


@translation("signbit", when=lambda call: call.input.is_floating_point())
@translation("prims::signbit")
def sign_bit(g: Builder, x: Value) -> Value:
    g.note("The sign bit of a NaN reads as clear: standard ONNX operators can't see it.")
    return is_negative(x)


@translation("copysign.Tensor copysign.Scalar")
def copy_sign(g: Builder, x: Value, sign: Any) -> Value:
    x, sign = operands(g, x, sign)
    return with_sign(x.abs(), is_negative(sign))


@translation("fmax fmin")
def extreme_ignoring_nan(g: Builder, a: Value, b: Value) -> Value:
    a, b = (x.to(torch.int32) if x.dtype is torch.bool else x for x in operands(g, a, b))
    wins = a > b if g.call.op is aten.fmax.default else a < b
    return where(wins | b.isnan(), a, b)


@translation("log1p.default")
def log1p_near_zero(g: Builder, x: Value) -> Value:
    """Stock's log(1 + x) is 0 below 6e-8."""
    return log_one_plus(*operands(g, x))


@translation("expm1.default special_expm1")
def expm1_near_zero(g: Builder, x: Value) -> Value:
    """exp(x) - 1 = tanh(x / 2) (exp(x) + 1), which subtracts nothing."""
    (x,) = operands(g, x)
    return where(x.abs() < 1e-20, x, (x * 0.5).tanh() * (x.exp() + 1))


@translation("logaddexp logaddexp2")
def logaddexp_without_overflow(g: Builder, a: Value, b: Value) -> Value:
    a, b = operands(g, a, b)
    return log_add_exp(a, b, math.e if g.call.op is aten.logaddexp.default else 2)


@translation("log_sigmoid")
def log_sigmoid_tails(g: Builder, x: Value) -> Value:
    """Stock's log(sigmoid(x)) is -inf below about -17 and loses every digit above 15."""
    (x,) = operands(g, x)
    return clamp(x, high=0) - log_one_plus((-x.abs()).exp())


@translation("logit", when=lambda call: call.eps is not None and not 0 <= call.eps <= 0.5)
def logit_odd_eps(g: Builder, x: Value, eps: float) -> Value:
    (x,) = operands(g, x)
    z = x if eps < 0 else where(x < eps, eps, clamp(x, high=1 - eps))
    return (z / (1 - z)).log()


def floor_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """Python's divmod for floats. floor(a / b) is one too many for 1 // 0.1."""
    rest = broadcast("Mod", a, b, fmod=1)
    wraps = (rest != 0) & ((rest < 0) != (b < 0))
    quotient = ((a - rest) / b - wraps.to(a.dtype)).round()
    return where(b == 0, a / b, quotient), where(wraps, rest + b, rest)


def _has_float_result(call: OperatorCall) -> bool:
    return bool(torch.result_type(*call.args[:2]).is_floating_point)


@translation("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", when=_has_float_result)
def exact_remainder(g: Builder, a: Any, b: Any) -> Value:
    return floor_divmod(*operands(g, a, b))[1]


def _rounds_wrongly(call: OperatorCall) -> bool:
    mode = call.rounding_mode
    return mode == "floor" or (mode == "trunc" and not _has_float_result(call))


def _is_float_or_of_number(call: OperatorCall) -> bool:
    return _has_float_result(call) or not isinstance(call.input, torch.Tensor)


@translation("floor_divide.default", when=_is_float_or_of_number)
@translation("div.Tensor_mode div.Scalar_mode", when=_rounds_wrongly)
def exact_quotient(g: Builder, a: Any, b: Any, rounding_mode: str = "floor") -> Value:
    """Stock divides integers as float32, which is wrong above 2**24."""
    a, b = operands(g, a, b)
    if a.dtype.is_floating_point:
        return floor_divmod(a, b)[0]
    if rounding_mode == "trunc":
        return a / b
    return a / b - ((a % b != 0) & ((a < 0) != (b < 0))).to(a.dtype)  # a // b could overflow


@translation(
    "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", when=lambda call: not _has_float_result(call)
)
def integer_power(g: Builder, base: Any, exponent: Any) -> Value:
    """Square and multiply. Runtimes compute Pow in floats, and stock keeps the base's dtype."""
    base = constant(base, g.dtype).long()
    if isinstance(exponent, int):
        result = base if exponent else constant(1).expand_as(base)
        for digit in f"{exponent:b}"[1:]:
            result = result * result * base if digit == "1" else result * result
        return result
    exponent = exponent.long()
    result = where(exponent >= 64, base, 1)  # of such powers, only those of 0, 1 and -1 fit
    for bit in reversed(range(6)):
        result = result * result * where((exponent & 2**bit) != 0, base, 1)
    return where((exponent < 0) & (base.abs() != 1), 0, result)


@translation("gcd.default prims::gcd")
def euclid(g: Builder, a: Value, b: Value) -> Value:
    a, b = (x.long().abs() for x in operands(g, a, b))

    def step(_: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return where(b == 0, a, b), a % maximum(b, 1)

    longest = 92  # Fibonacci numbers below 2**63
    return loop(longest, step, a.expand_as(b), b.expand_as(a), until=lambda a, b: ~b.any())[0]


@translation(
    "relu.default round.default floor.default ceil.default trunc.default",
    when=lambda call: call.input.dtype is torch.int64,
)
def keep_whole_numbers(g: Builder, x: Value) -> Value:
    """ONNX Runtime has these for floats only, which lose the last digits."""
    return maximum(x, 0) if g.call.op is aten.relu.default else x


@translation("heaviside", when=lambda call: call.input.is_floating_point())
def step_at_nan(g: Builder, x: Value, at_zero: Value) -> Value:
    return where(x == 0, at_zero, (x > 0).to(x.dtype))


@translation("sign.default", "onnxruntime", when=lambda call: call.input.is_floating_point())
def sign_of_nan(g: Builder, x: Value) -> Value:
    """torch's sign of NaN is 0."""
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@translation("xlogy.Tensor special_xlog1py.default")
def x_log_y(g: Builder, x: Any, y: Any) -> Value:
    x, y = operands(g, x, y)
    log = y.log() if g.call.op is aten.xlogy.Tensor else log_one_plus(y)
    return where(y.isnan(), NAN, where(x == 0, 0, x * log))


_ALIASES = {
    "divide": "div", "true_divide": "div", "multiply": "mul", "subtract": "sub",
    "greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le",
}  # fmt: skip


def _needs_promotion(call: OperatorCall) -> bool:
    a, b = call.args[:2]
    dtype = getattr(b, "dtype", a.dtype)
    return bool(dtype != a.dtype or not a.is_floating_point() or call.kwargs)


@decomposition(" ".join(_ALIASES), when=_needs_promotion, numbers="real")
def promote_alias(call: OperatorCall, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The exporter promotes the operands of `div`, but not those of its alias `divide`."""
    return getattr(torch, _ALIASES[call.op.overloadpacket.__name__])(*args, **kwargs)


def _has_mixed_bounds(call: OperatorCall) -> bool:
    return {type(call.min), type(call.max)} == {int, float}


@decomposition("clamp.default", when=_has_mixed_bounds, numbers="real")
def clamp_between_floats(
    call: OperatorCall, x: torch.Tensor, low: float, high: float
) -> torch.Tensor:
    """The exporter promotes the 0 of `clamp(0, 0.5)` to a tensor, and then finds no overload."""
    return x.clamp(float(low), float(high))


def _is_one_sided(call: OperatorCall) -> bool:
    bounds = [call.arguments.get(name) for name in ("min", "max")]
    return bool(call.input.is_floating_point() and sum(bound is None for bound in bounds) == 1)


def _has_computed_bound(call: OperatorCall) -> bool:
    return any(
        isinstance(bound, (torch.SymInt, torch.SymFloat)) for bound in call.arguments.values()
    )


@translation("clamp.default clip.default hardtanh.default", when=_has_computed_bound)
def clamp_at_computed_bounds(g: Builder, x: Value, low: Any, high: Any = None) -> Value:
    """A bound is a size or a tensor's `item()`, as in `clamp(0, x.max())`.

    The exporter promotes one bound to a tensor, and then finds no overload.
    """
    x = x.to(g.dtype)
    x = x if low is None else maximum(x, constant(low, g.dtype))
    return x if high is None else minimum(x, constant(high, g.dtype))


@translation("clamp.default clamp_min.default clamp_max.default", when=_is_one_sided)
def clamp_keeps_infinity(g: Builder, x: Value, first: Any, second: Any = None) -> Value:
    """Clip's missing bound is the largest finite number, not infinity."""
    low, high = (None, first) if g.call.op is aten.clamp_max.default else (first, second)
    bounds = (-INF if low is None else low, INF if high is None else high)
    return g.op("Clip", x, *(constant(bound, x.dtype) for bound in bounds))


@translation("angle.default", when=lambda call: call.input.is_floating_point())
def angle_of_real(g: Builder, x: Value) -> Value:
    return where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


def _is_rounded(number: Any) -> bool:
    return isinstance(number, float) and abs(number) < 1e38 and float(np.float32(number)) != number


@translation("scalar_tensor", when=lambda call: call.dtype is torch.float64 and _is_rounded(call.s))
def number_in_float64(g: Builder, number: float, **_: Any) -> Value:
    """Stock rounds a Python number to float32 on its way into a float64 tensor."""
    return constant(number, torch.float64)


@translation(
    "pow.Scalar", when=lambda c: c.exponent.dtype is torch.float64 and _is_rounded(c.input)
)
def base_in_float64(g: Builder, base: float, exponent: Value) -> Value:
    return base**exponent
