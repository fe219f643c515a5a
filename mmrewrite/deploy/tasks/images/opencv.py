"""Resize an image to the pixels that `cv2.resize` gives.

It never antialiases. On `uint8` its weights have 11 bits, and the sums of the first pass are kept.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

FILTERS = ("nearest", "bilinear", "bicubic")

_ONE = 2**11
_SHARPNESS = -0.75


@dataclass(frozen=True)
class OpenCV:
    """One of `FILTERS`. Builds of OpenCV round bicubic in several ways, up to a level apart."""

    filter: str

    def __call__(self, image: Tensor, size: Tensor, places: Sequence[Tensor]) -> Tensor:
        """Return the rows and columns `places` of an H x W x C image that is resized to `size`."""
        lengths = [torch.scalar_tensor(side, dtype=torch.int64) for side in image.shape[:2]]
        rows, columns = (self._taps(lengths[dim], size[dim], places[dim]) for dim in (0, 1))
        is_fixed = self.filter == "bilinear" and image.dtype is torch.uint8
        terms = []
        for index, weight in rows:
            lines = F.embedding(index, image.flatten(1)).unflatten(1, image.shape[1:])
            picked = [(lines.index_select(1, at), share[:, None]) for at, share in columns]
            if is_fixed:
                across = _total([pixels.int() * _whole(share) for pixels, share in picked])
                terms.append(_shift(_shift(across, 4) * _whole(weight)[:, None, None], 16))
            else:
                across = _total([pixels.float() * share for pixels, share in picked])
                terms.append(across * weight[:, None, None])
        if is_fixed:
            return _shift(_total(terms) + 2, 2).to(torch.uint8)
        if image.dtype is torch.uint8:
            return _total(terms).round().clamp(0, 255).to(torch.uint8)
        return _total(terms)

    def _taps(self, length: Tensor, count: Tensor, places: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return an input and its weight for each output, as often as the filter has taps."""
        scale = 1 / (count.double() / length.double())
        if self.filter == "nearest":
            first = (places.double() * scale).floor()
            weights = [torch.ones_like(first, dtype=torch.float32)]
        else:
            centres = ((places.double() + 0.5) * scale - 0.5).float()
            first = centres.floor()
            weights = [1 - (centres - first), centres - first]
        if self.filter == "bicubic":
            after, before = weights
            first, weights = first - 1, [_far(before), _near(before), _near(after), _far(after)]
        return [
            (torch.minimum((first.long() + number).clamp(min=0), length - 1), weight)
            for number, weight in enumerate(weights)
        ]


def _near(x: Tensor) -> Tensor:
    return ((_SHARPNESS + 2) * x - (_SHARPNESS + 3)) * x * x + 1


def _far(x: Tensor) -> Tensor:
    """The weight at a distance of 1 + x."""
    return _SHARPNESS * x * (x - 1) * (x - 1)


def _whole(weight: Tensor) -> Tensor:
    return (weight * _ONE).round().int()


def _shift(values: Tensor, bits: int) -> Tensor:
    return values.div(torch.tensor(2**bits, dtype=torch.int32), rounding_mode="trunc")


def _total(terms: Sequence[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
