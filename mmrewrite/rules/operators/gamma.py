"""The gamma function and its relatives, computed in float64."""

from __future__ import annotations

import math
from typing import Any

from mmrewrite.onnx.builder import Builder, Value, constant, loop, where
from mmrewrite.rules.operators.common import INF, NAN, aten, clamp, translation
from mmrewrite.rules.operators.tables import polynomial

# B(2), B(4), ..., the coefficients of every series here.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_SHIFT = 9  # the series are good to 1e-14 from here on
_NOTE = "An asymptotic series, within 1e-12 of the larger of 1 and the result."


def _turns(x: Value) -> Value:
    """pi x, reduced exactly to [-pi/2, pi/2]."""
    return (x - x.round()) * math.pi


def log_gamma(x: Value) -> Value:
    """Stirling's series at z + 9, the recurrence back to z, and the reflection formula."""
    z = where(x < 0, 1 - x, x)
    small = z < _SHIFT
    w = where(small, z + _SHIFT, z)
    pair = z * (z + 8)  # (z + k)(z + 8 - k) = pair + k (8 - k)
    rising = pair * (pair + 7) * (pair + 12) * (pair + 15) * (z + 4)
    series = [b / ((2 * k + 2) * (2 * k + 1)) for k, b in enumerate(_BERNOULLI)]
    result = (w - 0.5) * w.log() - w + polynomial(1 / (w * w), series) / w
    result = result - where(small, rising, 1).log() + math.log(2 * math.pi) / 2
    result = where((z == 1) | (z == 2), 0, result)
    result = where(x < 0, (math.pi / _turns(x).sin().abs()).log() - result, result)
    return where(x.isinf(), INF, result)


@translation("lgamma.default prims::lgamma")
def stirling_lgamma(g: Builder, x: Value) -> Value:
    g.note(_NOTE)
    return log_gamma(x.double())


@translation("digamma prims::digamma")
def series_digamma(g: Builder, x: Value) -> Value:
    g.note(_NOTE)
    x = x.double()
    z = where(x < 0, 1 - x, x)
    w = z + _SHIFT
    series = [0.0] + [b / (2 * k + 2) for k, b in enumerate(_BERNOULLI)]
    result = w.log() - 0.5 / w - polynomial(1 / (w * w), series)
    for k in range(1, _SHIFT):
        result = result - 1 / (z + k)
    result = result - where(x < 0, 1 / z, 1 / x)
    reflected = result - math.pi * _turns(x).cos() / _turns(x).sin()
    return where(x < 0, where(x == x.floor(), NAN, reflected), result)


def _zeta(s: Value, q: Value) -> Value:
    """Sum (q + k)**-s until q + k is large, and the rest by the Euler-Maclaurin formula."""
    deepest = where(q < 0, clamp(-q, high=1e6), 0).flatten().pad(0, 0, 1).amax()
    count = deepest.ceil().long() + _SHIFT
    zeros = constant(0.0).expand_as(s + q)
    total = loop(count, lambda k, total: [total + (q + k.double()) ** -s], zeros)[0]
    w = q + count.double()
    term, tail = s / w, w / (s - 1) + 0.5
    for k, bernoulli in enumerate(_BERNOULLI):
        tail = tail + term * (bernoulli / math.factorial(2 * k + 2))
        term = term * (s + (2 * k + 1)) * (s + (2 * k + 2)) / (w * w)
    total = total + where(w**-s == 0, 0, w**-s * tail)
    total = where(q <= 0, where(q == q.floor(), INF, where(s == s.floor(), total, NAN)), total)
    return where(s == 1, INF, where(s < 1, NAN, total))


@translation("special_zeta prims::zeta")
def hurwitz_zeta(g: Builder, s: Any, q: Any) -> Value:
    g.note(f"{_NOTE} q must be above -1e6.")
    return _zeta(constant(s, g.dtype).double(), constant(q, g.dtype).double())


@translation("polygamma")
def polygamma_from_zeta(g: Builder, n: int, x: Value) -> Value:
    """The n-th derivative of digamma is -(-1)**n n! zeta(n + 1, x)."""
    if n == 0:
        return series_digamma(g, x)
    return hurwitz_zeta(g, n + 1.0, x) * (-((-1.0) ** n) * math.factorial(n))


def _lower_series(a: Value, x: Value) -> Value:
    """The sum of x**k / (a (a + 1) ... (a + k)), which converges fast for x < a + 1."""

    def add(k: Value, term: Value, total: Value) -> tuple[Value, Value]:
        term = term * x / (a + k.double() + 1)
        return term, total + term

    return loop(10**5, add, 1 / a, 1 / a, until=lambda t, total: ~(t > total * 1e-15).any())[1]


def _upper_fraction(a: Value, x: Value) -> Value:
    """Legendre's continued fraction, by Lentz's method, for x >= a + 1."""

    def refine(k: Value, c: Value, d: Value, total: Value) -> tuple[Value, ...]:
        n = k.double() + 1
        above, below = n * (a - n), x - a + 2 * n + 1
        c, d = below + above / c, 1 / (below + above * d)
        return c, d, total * c * d

    def settled(c: Value, d: Value, _: Value) -> Value:
        return ~((c * d - 1).abs() > 1e-15).any()

    d = 1 / (x - a + 1)
    return loop(10**4, refine, constant(1e30).expand_as(d), d, d, until=settled)[2]


@translation("igamma igammac")
def incomplete_gamma(g: Builder, a: Value, x: Value) -> Value:
    g.note("Iterated to 1e-15; the error grows as 1e-16 a log(a), for a up to 1e8.")
    a, x = a.double().expand_as(x), x.double().expand_as(a)
    near = x < a + 1
    scale = (a * x.log() - x - log_gamma(a)).exp()
    valid = (a > 0) & (x > 0)  # for any other pair, the loops would never settle
    lower = scale * _lower_series(where(valid, a, 1), where(valid & near, x, 0))
    upper = scale * _upper_fraction(where(valid & ~near, a, 1), where(valid & ~near, x, 9))
    full, empty = (a == 0) | (x == INF), (x == 0) | (a == INF)
    lower, upper = where(near, lower, 1 - upper), where(near, 1 - lower, upper)
    if g.call.op is aten.igamma.default:
        result = where(full, 1, where(empty, 0, lower))
    else:
        result = where(full, 0, where(empty, 1, upper))
    undefined = (a == x) & ((a == 0) | (a == INF))
    return where(~((a >= 0) & (x >= 0)) | undefined, NAN, result)
