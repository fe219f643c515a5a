"""The tails and the inverse of the error function. Stock's 1 - erf(x) is 0 from x = 4 on."""

from __future__ import annotations

import math

import torch

from mmrewrite.onnx.builder import Builder, Value, where
from mmrewrite.rules.operators.arithmetic import log_one_plus
from mmrewrite.rules.operators.common import INF, NAN, translation
from mmrewrite.rules.operators.tables import tabulated


def _erfcx_profile(u: torch.Tensor) -> torch.Tensor:
    return torch.special.erfcx(2 / u - 2) / u


def _scaled_tail(g: Builder, size: Value) -> Value:
    """erfcx for size >= 0, which is u times a smooth function of u = 2 / (2 + size)."""
    u = 2 / (2 + size)
    return tabulated(g, _erfcx_profile, 0, 1, u) * u


def _tail(g: Builder, x: Value) -> Value:
    tail = _scaled_tail(g, x.abs()) * (-(x * x)).exp()
    return where(x < 0, 2 - tail, tail)


@translation("erfc.default special_erfc prims::erfc")
def erfc_tail(g: Builder, x: Value) -> Value:
    return _tail(g, x.double())


@translation("special_erfcx prims::erfcx")
def scaled_erfc(g: Builder, x: Value) -> Value:
    x = x.double()
    tail = _scaled_tail(g, x.abs())
    return where(x < 0, 2 * (x * x).exp() - tail, tail)


@translation("special_log_ndtr")
def log_normal_cdf(g: Builder, x: Value) -> Value:
    t = x.double() / math.sqrt(2)
    half = _scaled_tail(g, t.abs()) / 2
    return where(t < 0, half.log() - t * t, log_one_plus(-half * (-(t * t)).exp()))


def _quantile_profile(v: torch.Tensor) -> torch.Tensor:
    """ndtri((1 + x) / 2) / x, where s**2 = -log(1 - x**2) and v = log(1 + s)."""
    s = v.expm1()
    x = (-torch.expm1(-s * s)).sqrt()
    far = -torch.special.ndtri(torch.exp(-s * s) / (2 + 2 * x))
    return torch.where(s < 1, torch.erfinv(x) * math.sqrt(2), far) / x


def _quantile(g: Builder, x: Value, room: Value) -> Value:
    """The normal quantile at (1 + x) / 2, given room = 1 - x**2 computed without cancellation."""
    s = room.log().abs().sqrt()
    inside = tabulated(g, _quantile_profile, 0, math.log(27.6), (s + 1).log()) * x
    return where(room < 0, NAN, where(room == 0, x * INF, inside))


@translation("erfinv prims::erf_inv")
def inverse_erf(g: Builder, x: Value) -> Value:
    x = x.double()
    return _quantile(g, x, (1 - x) * (1 + x)) / math.sqrt(2)


@translation("special_ndtri prims::ndtri")
def normal_quantile(g: Builder, p: Value) -> Value:
    p = p.double()
    return _quantile(g, 2 * p - 1, 4 * p * (1 - p))
