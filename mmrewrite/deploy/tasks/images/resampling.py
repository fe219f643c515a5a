"""Resize a `uint8` image to the very pixels that Pillow gives, or that torch gives.

Both filter one axis and then the other, with weights in fixed point, and round to 8 bits in
between. They differ in the weights' number of bits. No runtime's Resize does the same.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from mmrewrite.capture.sizes.derived_sizes import derived_size

_MOST_BITS = 22  # with 8 for a pixel and 2 for overshoot, a sum fits int32


def _cubic(x: Tensor) -> Tensor:
    outer = (((x - 5) * x + 8) * x - 4) * -0.5
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)


# Each filter's radius, and its weight at a distance within that.
FILTERS: Mapping[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _cubic),
    "lanczos": (3, lambda x: x.sinc() * (x / 3).sinc()),
}


class _Taps(NamedTuple):
    """The inputs of each output and their weights, as outputs x groups x taps."""

    inputs: Tensor
    weights: Tensor
    one: Tensor  # the weight that stands for 1


@dataclass(frozen=True)
class FixedPoint:
    """An antialiasing filter. Pillow's weights have 22 bits, and torch's are kept within int16.

    With `reorders`, an image that loses over twice as many rows as columns loses its rows first.
    """

    filter: str
    in_int16: bool
    reorders: bool = False

    def __call__(self, image: Tensor, size: Tensor, places: Sequence[Tensor]) -> Tensor:
        """Return the rows and columns `places` of an H x W x C image that is resized to `size`."""
        lengths = [torch.scalar_tensor(side, dtype=torch.int64) for side in image.shape[:2]]
        rows, columns = (self._taps(lengths[dim], size[dim], places[dim]) for dim in (0, 1))
        if not self.reorders:
            return _down(_across(image, columns), rows)
        # Not every backend has branches. The order that is not taken computes a single line.
        rows_first = lengths[0] - size[0] > (2 * (lengths[1] - size[1])).clamp(min=0)
        some_rows, all_rows = _all_or_one(rows, rows_first)
        some_columns, all_columns = _all_or_one(columns, ~rows_first)
        return torch.where(
            rows_first,
            _across(_down(image, some_rows), columns).index_select(0, all_rows),
            _down(_across(image, some_columns), rows).index_select(1, all_columns),
        )

    def _taps(self, length: Tensor, count: Tensor, places: Tensor) -> _Taps:
        radius, weigh = FILTERS[self.filter]
        longer = torch.maximum(length, count)
        # Positions are in units of 1 / (2 * count) inputs, in which all of them are whole.
        outputs = torch.arange(derived_size(count, None)) if self.in_int16 else places
        centres = (2 * outputs + 1)[:, None] * length
        first = _quotient((centres - 2 * radius * longer + count).clamp(min=0), 2 * count)
        steps = derived_size(_quotient(longer + count - 1, count), None)
        index = first + torch.arange(2 * radius * steps)
        distance = ((2 * index + 1) * count - centres).abs().double() / (2 * longer).double()
        weights = torch.where((index < length) & (distance < radius), weigh(distance), 0.0)
        weights = weights / weights.sum(1, keepdim=True)
        one = torch.tensor(2.0**_MOST_BITS, dtype=torch.float64)
        if self.in_int16:  # the largest weight of all decides, also if its output is cropped
            powers = torch.tensor([2.0**n for n in range(_MOST_BITS + 1)], dtype=torch.float64)
            one = torch.where(weights.max() * powers + 0.5 < 2**15, powers, 1.0).max()
            index, weights = index.index_select(0, places), weights.index_select(0, places)
        whole = (weights * one + 0.5 * weights.sign()).int()
        index, groups = torch.minimum(index, length - 1), (2 * radius, steps)
        return _Taps(index.unflatten(1, groups), whole.unflatten(1, groups), one.int())


def _quotient(dividend: Tensor, divisor: Tensor) -> Tensor:
    return dividend.div(divisor, rounding_mode="trunc")  # one operator, where `//` takes several


def _all_or_one(taps: _Taps, is_used: Tensor) -> tuple[_Taps, Tensor]:
    """Keep only the first output unless `is_used`. Also return the index that makes up for that."""
    index = torch.arange(taps.inputs.shape[0]) * is_used
    kept = torch.arange(derived_size(index.max() + 1, None))
    some = _Taps(taps.inputs.index_select(0, kept), taps.weights.index_select(0, kept), taps.one)
    return some, index


def _down(image: Tensor, taps: _Taps) -> Tensor:
    """Resize along the first axis. One group of taps takes about as much memory as the image."""
    total = _quotient(taps.one, torch.tensor(2, dtype=torch.int32))
    lines = image.flatten(1)
    for index, weights in zip(
        taps.inputs.unbind(1), taps.weights[..., None].unbind(1), strict=True
    ):
        products = F.embedding(index, lines).int() * weights
        total = total + products.sum(1, dtype=torch.int32)
    return _quotient(total, taps.one).clamp(0, 255).to(torch.uint8).unflatten(1, image.shape[1:])


def _across(image: Tensor, taps: _Taps) -> Tensor:
    return _down(image.permute(1, 2, 0), taps).permute(2, 0, 1)


@functools.cache
def pillow_reorders() -> bool:
    """Say whether the installed Pillow chooses the order of its two passes, as new ones do."""
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 9), dtype=np.uint8))
    return noise.resize((7, 7)).tobytes() != noise.resize((7, 40)).resize((7, 7)).tobytes()


@dataclass(frozen=True)
class Interpolate:
    """Any other call of torch's `interpolate`, which exports as it is."""

    options: Mapping[str, Any]

    def __call__(self, image: Tensor, size: Tensor, places: Sequence[Tensor]) -> Tensor:
        sides = [derived_size(side, None) for side in size]
        resized = F.interpolate(image.permute(2, 0, 1)[None].float(), sides, **self.options)[0]
        return resized[:, places[0]][:, :, places[1]].permute(1, 2, 0)
