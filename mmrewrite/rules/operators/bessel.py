"""Bessel and Airy functions: a table near zero, and a table of the asymptotic form's factors."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import special

from mmrewrite.onnx.builder import Builder, Value, where
from mmrewrite.rules.operators.common import INF, NAN, translation
from mmrewrite.rules.operators.tables import Function, polynomial, tabulated

_FAR = 5.0  # beyond this, a function is tabulated in _FAR / x


def _order(g: Builder) -> int:
    return int("1" in g.call.op.name())


@functools.cache
def _profiles(order: int) -> dict[str, Function]:
    """The smooth parts of I, J, K and Y: `near` ones are functions of x, and `far` of _FAR / x."""
    i, j, y = (getattr(special, f"{name}{order}") for name in ("i", "bessel_j", "bessel_y"))
    scaled_i = getattr(special, f"i{order}e")
    scaled_k = getattr(special, f"scaled_modified_bessel_k{order}")

    def wave(u: torch.Tensor) -> torch.Tensor:
        x = _FAR / u
        return torch.complex(j(x), y(x)) * torch.polar(x.sqrt(), -x)

    return {
        "near i": lambda x: scaled_i(x) / x**order,
        "far i": lambda u: scaled_i(_FAR / u) * (_FAR / u).sqrt(),
        "near j": lambda x: j(x) / x**order,
        "near y": lambda x: (y(x) - 2 / math.pi * x.log() * j(x)) * x**order,
        "far real": lambda u: wave(u).real,
        "far imag": lambda u: wave(u).imag,
        "i": lambda x: i(x) / x**order,
        "near k": lambda x: (scaled_k(x) / x.exp() + (-1) ** order * x.log() * i(x)) * x**order,
        "far k": lambda u: scaled_k(2 / u) * (2 / u).sqrt(),
    }


def _near(g: Builder, name: str, x: Value, limit: float = _FAR) -> Value:
    return tabulated(g, _profiles(_order(g))[name], 0, limit, x)


def _far(g: Builder, name: str, x: Value, limit: float = _FAR) -> Value:
    return tabulated(g, _profiles(_order(g))[name], 0, 1, limit / x) / x.sqrt()


@translation(
    "i0 special_i0e special_i1 special_i1e special_modified_bessel_i0 special_modified_bessel_i1"
)
def bessel_i(g: Builder, x: Value) -> Value:
    x = x.double()
    size, odd = x.abs(), _order(g)
    near, far = _near(g, "near i", size), _far(g, "far i", size)
    scaled = where(size <= _FAR, near * x if odd else near, far * x.sign() if odd else far)
    return scaled if g.call.op.name().endswith("e") else scaled * size.exp()


@translation(
    "special_modified_bessel_k0 special_modified_bessel_k1 "
    "special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1"
)
def bessel_k(g: Builder, x: Value) -> Value:
    x = x.double()
    smooth, singular = _near(g, "near k", x, 2), x.log() * _near(g, "i", x, 2)
    near = smooth / x + singular * x if _order(g) else smooth - singular
    far = _far(g, "far k", x, 2)
    if "scaled" in g.call.op.name():
        return where(x == 0, INF, where(x <= 2, near * x.exp(), far))
    return where(x == 0, INF, where(x <= 2, near, far * (-x).exp()))


@translation("special_bessel_j0 special_bessel_j1")
def bessel_j(g: Builder, x: Value) -> Value:
    x = x.double()
    size, odd = x.abs(), _order(g)
    near = _near(g, "near j", size)
    far = _far(g, "far real", size) * size.cos() - _far(g, "far imag", size) * size.sin()
    return where(size <= _FAR, near * x if odd else near, far * x.sign() if odd else far)


@translation("special_bessel_y0 special_bessel_y1")
def bessel_y(g: Builder, x: Value) -> Value:
    x = x.double()
    smooth, singular = _near(g, "near y", x), x.log() * _near(g, "near j", x) * (2 / math.pi)
    near = smooth / x + singular * x if _order(g) else smooth + singular
    far = _far(g, "far real", x) * x.sin() + _far(g, "far imag", x) * x.cos()
    return where(x == 0, -INF, where(x <= _FAR, near, far))


@translation("special_spherical_bessel_j0")
def spherical_bessel(g: Builder, x: Value) -> Value:
    x = x.double()
    return where(x == 0, 1, where(x.isinf(), 0, x.sin() / x))


def _airy_coefficients() -> list[float]:
    terms = [1.0]
    for k in range(1, 14):
        terms.append(terms[-1] * (6 * k - 5) * (6 * k - 3) * (6 * k - 1) / (216 * k * (2 * k - 1)))
    return terms


@translation("special_airy_ai")
def airy(g: Builder, x: Value) -> Any:
    """A table on [-9, 9], and outside it the asymptotic series in zeta = 2/3 |x|**1.5."""
    x = x.double()
    terms, root = _airy_coefficients(), x.abs().sqrt()
    zeta, scale = x.abs() * root * (2 / 3), (root * math.pi).sqrt()
    right = polynomial(-1 / zeta, terms) * (-zeta).exp() / (2 * scale)
    even, odd = (polynomial(-1 / (zeta * zeta), terms[start::2]) for start in (0, 1))
    phase = zeta - math.pi / 4
    left = (even * phase.cos() + odd / zeta * phase.sin()) / scale
    left = where(x < -9, left, tabulated(g, special.airy_ai, -9, 0, x))
    right = where(x > 9, right, tabulated(g, special.airy_ai, 0, 9, x))
    return where(x.isinf(), NAN, where(x < 0, left, right))
