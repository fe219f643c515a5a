"""Compare two tensors: each element by the scale of its column or channel, and integers exactly."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch

# The largest error that passes without further ado, as a fraction of an element's scale.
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
    """`error` is relative to the output's largest value. `problem` is None if the outputs agree."""

    error: float
    problem: str | None = None


def identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Say whether two tensors have the same shape, dtype and values. NaN equals NaN."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def is_exact(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def tolerance_for(dtype: torch.dtype, at_least: float | None = None) -> float:
    return 0.0 if is_exact(dtype) else max(TOLERANCES.get(dtype, DEFAULT_TOLERANCE), at_least or 0)


def scale_of(tensor: torch.Tensor) -> float:
    """The largest magnitude, leaving out infinities and the fill value of a mask."""
    return float(_without_fill(_magnitudes(tensor)).max()) if tensor.numel() else 0.0


def column_scales(sizes: torch.Tensor) -> torch.Tensor:
    """For each element, the largest of `sizes` in its row, column or channel, whichever is least.

    A column is all the elements that have the same index on one axis.
    """
    return functools.reduce(torch.minimum, _columns(sizes))


def _columns(sizes: torch.Tensor) -> list[torch.Tensor]:
    """For each axis that is longer than 1, the largest of `sizes` at each of its indices."""
    axes = [axis for axis in range(sizes.dim()) if sizes.shape[axis] > 1]
    if len(axes) < 2 or not sizes.numel():
        return [sizes]
    *others, last = axes
    return [*_columns(sizes.amax(last, keepdim=True)), sizes.amax(others, keepdim=True)]


def _magnitudes(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor if tensor.dtype is torch.float32 else tensor.double()).abs().nan_to_num_(0, 0)


def _without_fill(sizes: torch.Tensor) -> torch.Tensor:
    """A mask's fill values are huge, with a gap below them."""
    if float(sizes.max()) < LEAST_FILL:
        return sizes
    sizes = torch.where(sizes < torch.finfo(torch.float32).max / 4, sizes, 0)
    top = float(sizes.max())
    rest = torch.where(sizes < top * 0.99, sizes, 0)
    return rest if top >= LEAST_FILL and 0 < float(rest.max()) < top / 200 else sizes


def distance(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """The error of each element. It is 0 where both are NaN, and infinite where only one is."""
    plain = expected.dtype is actual.dtype is torch.float32
    want, got = (expected, actual) if plain else (expected.double(), actual.double())
    error = (want - got).abs()
    if is_exact(expected.dtype):  # a double can't tell large integers apart
        differs = expected != actual if expected.dtype is actual.dtype else error != 0
        return torch.where(differs, error.clamp(min=1), 0)
    endless = torch.finfo(expected.dtype).max / 4
    if not error.numel() or float(error.max()) < endless / 2**24:
        return error
    same = (want.abs() >= endless) & (got.abs() >= endless) & (want.sign() == got.sign())
    same |= want.isnan() & got.isnan()
    return torch.where(same, 0, error.nan_to_num(nan=math.inf, posinf=math.inf))


def limits_for(expected: torch.Tensor, tolerance: float, floor: float = FLOOR) -> torch.Tensor:
    """The error that each element may have before rounding is measured."""
    if is_exact(expected.dtype) or not expected.numel():
        return torch.zeros(expected.shape)
    sizes = _magnitudes(expected)
    return torch.maximum(column_scales(_without_fill(sizes)), sizes).mul_(tolerance).add_(floor)


def compare(expected: torch.Tensor, actual: torch.Tensor, limits: torch.Tensor) -> Difference:
    """Hold each element of `actual` to within its limit of `expected`. Neither may be complex."""
    if expected.shape != actual.shape:
        return Difference(
            math.inf, f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
        )
    if not expected.numel():
        return Difference(0.0)
    errors = distance(expected, actual)
    relative, wrong = share_of_scale(expected, errors), errors > limits
    if not bool(wrong.any()):
        return Difference(relative)
    index = int(torch.where(wrong, errors / limits.clamp(min=1e-30), 0).argmax())
    want, got = (tensor.flatten()[index].item() for tensor in (expected, actual))
    values = f"{got} for {want}" if is_exact(expected.dtype) else f"{got:.6g} for {want:.6g}"
    place = [int(n) for n in torch.unravel_index(torch.tensor(index), expected.shape or (1,))]
    return Difference(
        relative,
        f"differs in {int(wrong.sum())} of {errors.numel()} values, most at {place} ({values})",
    )


def error_if_slight(expected: torch.Tensor, actual: torch.Tensor, tolerance: float) -> float | None:
    """Return the error that `compare` would, if it is within the least of the elements' limits.

    This settles most comparisons of floats in a few passes. None says nothing either way.
    """
    is_plain = expected.dtype is actual.dtype is torch.float32 and expected.shape == actual.shape
    if not is_plain or not expected.numel():
        return None
    work = expected.abs()
    columns = _columns(work)
    least, scale = min(float(column.min()) for column in columns), float(columns[0].max())
    error = float(torch.sub(expected, actual, out=work).abs_().max())
    if scale < LEAST_FILL and error <= tolerance * least:  # not so with NaN
        return error / max(scale, FLOOR / DEFAULT_TOLERANCE)
    return None


def share_of_scale(expected: torch.Tensor, errors: torch.Tensor) -> float:
    """The largest of `errors`, as a fraction of the output's largest value."""
    least = 1.0 if is_exact(expected.dtype) else FLOOR / DEFAULT_TOLERANCE
    return float((errors / _magnitudes(expected).clamp_(min=max(scale_of(expected), least))).max())


def compare_roughly(
    expected: torch.Tensor, actual: torch.Tensor, tolerance: float, floor: float = FLOOR
) -> Difference:
    """Allow `tolerance` of the output's largest value, for use where rounding can't be measured."""
    slack = 0.0 if is_exact(expected.dtype) else tolerance * scale_of(expected)
    return compare(expected, actual, limits_for(expected, tolerance, floor).clamp_(min=slack))
