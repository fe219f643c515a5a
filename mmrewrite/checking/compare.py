"""Judge one output: by its scale and dtype, and integers exactly."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

# The largest error that passes without further ado, as a fraction of the output's largest value.
TOLERANCES = {
    torch.float64: 1e-4,
    torch.complex128: 1e-4,
    torch.float16: 1e-2,
    torch.bfloat16: 4e-2,
}
DEFAULT_TOLERANCE = 1e-3
LEAST_FILL = 9000.0  # masks are filled with -1e4, -1e9, the lowest float or -inf
FLOOR = 1e-7  # an absolute error that passes even where the output is all zeros


@dataclass(frozen=True)
class Difference:
    """`error` is relative to the output's scale. `problem` is None if the outputs agree."""

    error: float
    problem: str | None = None


def is_exact(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def tolerance_for(dtype: torch.dtype, at_least: float | None = None) -> float:
    return 0.0 if is_exact(dtype) else max(TOLERANCES.get(dtype, DEFAULT_TOLERANCE), at_least or 0)


def scale_of(tensor: torch.Tensor) -> float:
    """The largest magnitude, leaving out infinities and the fill value of a mask."""
    if not tensor.numel():
        return 0.0
    sizes = (tensor if tensor.is_floating_point() else tensor.double()).abs()
    if (top := float(sizes.max())) < LEAST_FILL:
        return top
    return float(torch.where(sizes < _ceiling(sizes), sizes, 0).max())


def _ceiling(sizes: torch.Tensor) -> float:
    """The magnitude from which values are a mask's fill: huge ones, with a gap below them."""
    ceiling = torch.finfo(sizes.dtype).max / 4
    top = float(torch.where(sizes < ceiling, sizes, 0).max())
    rest = float(torch.where(sizes < top * 0.99, sizes, 0).max())
    return top * 0.99 if top >= LEAST_FILL and 0 < rest < top / 200 else ceiling


def distance(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """The error of each element. It is 0 where both are NaN, and infinite where only one is."""
    plain = expected.dtype is actual.dtype is torch.float32
    want, got = (expected, actual) if plain else (expected.double(), actual.double())
    error = (want - got).abs()
    if is_exact(expected.dtype):  # a double can't tell large integers apart
        differs = expected != actual if expected.dtype is actual.dtype else error != 0
        return torch.where(differs, error.clamp(min=1), 0)
    if not error.numel() or (
        float(error.max()) < math.inf and float(want.abs().max()) < LEAST_FILL
    ):
        return error
    endless = torch.finfo(expected.dtype).max / 4
    same = (want.abs() >= endless) & (got.abs() >= endless) & (want.sign() == got.sign())
    is_fill = want.isfinite() & (want.abs() >= _ceiling(expected.abs()))
    same |= is_fill & (error <= want.abs() * tolerance_for(expected.dtype))
    same |= want.isnan() & got.isnan()
    return torch.where(same, 0, error.nan_to_num(nan=math.inf, posinf=math.inf))


def limit_for(expected: torch.Tensor, tolerance: float) -> float:
    return 0.0 if is_exact(expected.dtype) else tolerance * scale_of(expected) + FLOOR


def compare(expected: torch.Tensor, actual: torch.Tensor, tolerance: float) -> Difference:
    """Both tensors are as a file has them."""
    if expected.shape != actual.shape:
        return Difference(
            math.inf, f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
        )
    if not expected.numel():
        return Difference(0.0)
    errors, scale = distance(expected, actual), scale_of(expected)
    worst = float(errors.max())
    relative = worst / max(scale, FLOOR / (tolerance or FLOOR))
    limit = limit_for(expected, tolerance)
    if worst <= limit:
        return Difference(relative)
    index = int(errors.argmax())
    want, got = (tensor.flatten()[index].item() for tensor in (expected, actual))
    values = f"{got} for {want}" if is_exact(expected.dtype) else f"{got:.6g} for {want:.6g}"
    return Difference(
        relative,
        f"differs in {int((errors > limit).sum())} of {errors.numel()} values, by up to "
        f"{worst:.3g} at a scale of {scale:.3g} ({values})",
    )
