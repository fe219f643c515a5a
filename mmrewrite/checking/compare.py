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
    """The largest magnitude, leaving out infinities and the near-infinite values of masks."""
    if not tensor.numel():
        return 0.0
    sizes = (tensor if tensor.is_floating_point() else tensor.double()).abs()
    ceiling = torch.finfo(sizes.dtype).max / 4
    if (top := float(sizes.max())) < ceiling:
        return top
    return float(torch.where(sizes < ceiling, sizes, 0).max())


def distance(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """The error of each element. It is 0 where both are NaN, and infinite where only one is."""
    plain = expected.dtype is actual.dtype is torch.float32
    want, got = (expected, actual) if plain else (expected.double(), actual.double())
    error = (want - got).abs()
    if is_exact(expected.dtype):  # a double can't tell large integers apart
        differs = expected != actual if expected.dtype is actual.dtype else error != 0
        return torch.where(differs, error.clamp(min=1), 0)
    ceiling = torch.finfo(expected.dtype).max / 4
    if not error.numel() or (float(error.max()) < math.inf and float(want.abs().max()) < ceiling):
        return error
    both_huge = (want.abs() >= ceiling) & (got.abs() >= ceiling) & (want.sign() == got.sign())
    same = both_huge | (want.isnan() & got.isnan())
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
