"""Approximate a smooth function by a table of polynomials, fitted at export to PyTorch's own."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from mmrewrite.onnx.builder import Builder, Value, constant, maximum, minimum

Function = Callable[[torch.Tensor], torch.Tensor]

_PIECES = 128


def polynomial(x: Value, coefficients: Sequence[Value | float]) -> Value:
    """c[0] + c[1] x + c[2] x**2 + ..., by Horner's rule."""
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def tabulated(g: Builder, function: Function, low: float, high: float, x: Value) -> Value:
    """function(x) for float64 `x` in [low, high]. Elsewhere the result is meaningless."""
    exact = g.dtype is torch.float64
    error = "1e-12" if exact else "1e-7"
    g.note(f"An approximation by polynomials, within {error} of the function's local magnitude.")
    table = _fit(function, low, high, 8 if exact else 4)
    place = (x - low) * (_PIECES / (high - low))
    piece = minimum(maximum(place.to(torch.int32), 0), _PIECES - 1)
    flat = piece.flatten()
    coefficients = [constant(row).gather(0, flat) for row in table]
    return polynomial((place - piece.double()).flatten(), coefficients).reshape(*x.shape)


@functools.lru_cache(maxsize=64)
def _fit(function: Function, low: float, high: float, degree: int) -> torch.Tensor:
    """Interpolate at the Chebyshev nodes of each piece. Row k holds the coefficients of t**k."""
    counter = functools.partial(torch.arange, dtype=torch.float64, device="cpu")
    nodes = (1 - torch.cos((counter(degree + 1) + 0.5) * math.pi / (degree + 1))) / 2
    values = function(low + (counter(_PIECES) + nodes[:, None]) * (high - low) / _PIECES)
    return torch.linalg.solve(nodes[:, None] ** counter(degree + 1), values)
