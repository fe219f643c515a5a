"""The ways in which libraries choose an image's new size, each with its own rounding.

A rule maps the height and width to the new ones, as float64 tensors that hold whole numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

Sides = tuple[int, int]  # height, width
SizeRule = Callable[[Tensor], Tensor]

# Images whose new sizes reveal a rule's numbers.
SQUARE, WIDE, TALL = (101, 101), (32, 512), (512, 32)


def sides_of(image: Tensor) -> Tensor:
    """Return the height and width of an H x W x C image, as a size rule takes them."""
    return torch.stack([torch.scalar_tensor(side, dtype=torch.float64) for side in image.shape[:2]])


def candidates(square: Sides, wide: Sides, tall: Sides, longest: int | None) -> Iterator[SizeRule]:
    """Yield the rules that may have given these sizes. `longest` is the library's stated limit."""
    shorter, box = square[0], (tall[0], wide[1])
    longer = longest or (wide[1] if wide[0] < shorter else None)
    yield lambda sides: sides
    yield lambda sides: _constant(square)
    yield partial(_shorter_side, shorter, longer)
    if longer:
        yield partial(_detr, shorter, longer)
        yield partial(_yolos, shorter, longer)
    yield lambda sides: (sides * (_constant(box) / sides).min()).floor()  # fit within a box
    yield lambda sides: (sides / (sides / _constant(box)).max()).round()
    yield lambda sides: (sides / (sides / _constant((wide[0], tall[1]))).min()).round()  # cover one


def _constant(sides: Sides) -> Tensor:
    return torch.tensor(sides, dtype=torch.float64)


def _shorter_side(shorter: int, longer: int | None, sides: Tensor) -> Tensor:
    """torchvision's `Resize(shorter, max_size=longer)`."""
    size = (shorter * sides.long() // sides.min().long()).double()
    if longer is None:
        return size
    return torch.where(size.max() > longer, (longer * size / size.max()).floor(), size)


def _detr(shorter: int, longer: int, sides: Tensor) -> Tensor:
    """The longer side follows from the shorter one before that is rounded."""
    short, long = sides.min(), sides.max()
    target = torch.where(long / short * shorter > longer, longer * short / long, float(shorter))
    size = torch.where(sides == short, target.round(), (target * long / short).floor())
    return torch.where(target.round() == short, sides, size)


def _yolos(shorter: int, longer: int, sides: Tensor) -> Tensor:
    return (_detr(shorter, longer, sides) / 16).floor() * 16
