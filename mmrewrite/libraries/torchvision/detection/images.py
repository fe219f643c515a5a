"""Resize images of any size, and pad them into one batch."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F

from mmrewrite.plugins import derived_size, example_of, replaces, static

_TRANSFORM = "torchvision.models.detection.transform"


def _resized(sides: torch.Tensor, limits: torch.Tensor) -> torch.Tensor:
    return (sides * (limits / torch.stack([sides.min(), sides.max()])).min()).long()


@replaces(f"{_TRANSFORM}._resize_image_and_masks", uses="min max interpolate bilinear")
def detector_resize(
    origin: Any,
    image: torch.Tensor,
    self_min_size: int,
    self_max_size: int,
    target: Any = None,
    fixed_size: Any = None,
) -> Any:
    """side' = floor(side * min(min_size / shorter, max_size / longer)), in float64.

    The product is often a whole number but for rounding, so any other precision is a pixel off.
    """
    sides = image.shape[-2:]
    if static(*sides) or target is not None or fixed_size is not None:
        return NotImplemented
    limits = torch.tensor([self_min_size, self_max_size], dtype=torch.float64)
    lengths = torch.stack([torch.scalar_tensor(side, dtype=torch.float64) for side in sides])
    examples = _resized_example(sides, self_min_size, self_max_size)
    size = [derived_size(*pair) for pair in zip(_resized(lengths, limits), examples, strict=True)]
    return F.interpolate(image[None], size, mode="bilinear", align_corners=False)[0], None


def _resized_example(sides: Any, min_size: int, max_size: int) -> list[int | None]:
    height, width = map(example_of, sides)
    if height is None or width is None:
        return [None, None]
    scale = min(min_size / min(height, width), max_size / max(height, width))
    return [int(height * scale), int(width * scale)]


@replaces(f"{_TRANSFORM}.GeneralizedRCNNTransform.batch_images", uses="max_by_axis ceil new_full")
def detector_padding(
    origin: Any, self: Any, images: list[torch.Tensor], size_divisible: int = 32
) -> Any:
    """Pad with zeros to d * ceil(largest side / d), which the backbone's strides then divide."""
    if all(static(*image.shape) for image in images):
        return NotImplemented
    height, width = (
        _rounded_up([image.shape[dim] for image in images], size_divisible) for dim in (-2, -1)
    )
    padded = []
    for image in images:
        right, below = width - image.shape[-1], height - image.shape[-2]
        torch._check(right >= 0)
        torch._check(below >= 0)
        padded.append(F.pad(image, (0, right, 0, below)))
    return torch.stack(padded)


def _rounded_up(sides: list[Any], step: int) -> Any:
    steps = (functools.reduce(torch.sym_max, sides) + step - 1) // step
    if static(steps):
        return steps * step
    return derived_size(torch.scalar_tensor(steps, dtype=torch.int64), example_of(steps)) * step
