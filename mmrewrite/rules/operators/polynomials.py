"""Orthogonal polynomials of any degree, as one loop over their three-term recurrence."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mmrewrite.onnx.builder import Builder, Value, constant, loop, where
from mmrewrite.rules.operators.arithmetic import operands
from mmrewrite.rules.operators.common import translation

Step = Callable[[Value, Value, Value, Value], Value]


def _chebyshev(x: Value, k: Value, p: Value, q: Value) -> Value:
    return (x + x) * q - p


# P(1) as slope and offset, and P(k + 1) from x, k, P(k - 1) and P(k). P(0) is 1.
_FAMILIES: dict[str, tuple[int, int, Step]] = {
    "chebyshev_polynomial_t": (1, 0, _chebyshev),
    "chebyshev_polynomial_u": (2, 0, _chebyshev),
    "chebyshev_polynomial_v": (2, -1, _chebyshev),
    "chebyshev_polynomial_w": (2, 1, _chebyshev),
    "hermite_polynomial_h": (2, 0, lambda x, k, p, q: (x + x) * q - (k + k) * p),
    "hermite_polynomial_he": (1, 0, lambda x, k, p, q: x * q - k * p),
    "laguerre_polynomial_l": (-1, 1, lambda x, k, p, q: ((k + k + (1 - x)) * q - k * p) / (k + 1)),
    "legendre_polynomial_p": (1, 0, lambda x, k, p, q: ((k + k + 1) * x * q - k * p) / (k + 1)),
}
_SHIFTED = [f"shifted_{name}" for name in _FAMILIES if "chebyshev" in name]


@translation(" ".join(f"special_{name}" for name in [*_FAMILIES, *_SHIFTED]))
def orthogonal_polynomial(g: Builder, x: Any, degree: Any) -> Value:
    name = g.call.op.overloadpacket.__name__.removeprefix("special_")
    slope, offset, following = _FAMILIES[name.removeprefix("shifted_")]
    x, degree = operands(g, x, degree)
    x = (x + x - 1 if name in _SHIFTED else x).expand_as(degree)
    degree = where(degree.abs() < 2**31, degree, -1).long()

    def step(index: Value, p: Value, q: Value, result: Value) -> tuple[Value, ...]:
        k = index + 1
        return q, following(x, k.to(x.dtype), p, q), where(degree == k, q, result)

    highest = degree.flatten().pad(0, 0, 1).amax()
    ones = constant(1, x.dtype).expand_as(x)
    return loop(highest, step, ones, x * slope + offset, ones * (degree == 0).to(x.dtype))[2]
