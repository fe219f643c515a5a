"""The step from a decoded image of any size to a network's input."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmrewrite.capture.sizes.derived_sizes import derived_size
from mmrewrite.deploy.tasks.images.resampling import FixedPoint
from mmrewrite.deploy.tasks.images.sizing import TALL, WIDE, Sides, SizeRule, sides_of

ASPECT_LIMITS = ("height <= 20 * width", "width <= 20 * height")

# From how much larger than the canvas the image is, to the row and column where the canvas starts.
ANCHORS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "centre": lambda excess: excess / 2,
    "centre, a half to even": lambda excess: torch.where(
        excess > 0, (excess / 2).round(), excess / 2
    ),
    "top left": torch.zeros_like,
}


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop or pad to a canvas, and normalise.

    `canvas` is None where the result's size varies. `channels` are the image's in the network's
    order, or None for grey. A channel's values run from `black` to `white`, and its padding is
    `fill`, which is None if there never is any.
    """

    size_rule: SizeRule
    resample: Callable[[Tensor, Tensor, Sequence[Tensor]], Tensor] | None
    canvas: Sides | None
    channels: Sequence[int] | None
    black: Sequence[float]
    white: Sequence[float]
    anchor: str = "top left"
    fill: Sequence[float] | None = None

    def __call__(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """From `uint8` H x W x 3, return the C x H x W values, and which of them are no padding."""
        size, rows, columns = self._places(image)
        inside = ((rows >= 0) & (rows < size[0]))[:, None] & (columns >= 0) & (columns < size[1])
        places = [torch.minimum(x.clamp(min=0), size[n] - 1) for n, x in enumerate((rows, columns))]
        pixels = _grey(image) if self.channels is None else image
        if self.resample:
            pixels = self.resample(pixels, size, places)
        elif self.canvas:
            pixels = pixels[places[0]][:, places[1]]
        pixels = pixels.permute(2, 0, 1)
        if self.channels and list(self.channels) != [0, 1, 2]:
            pixels = pixels[list(self.channels)]
        black, white = _by_channel(self.black), _by_channel(self.white)
        values = pixels.float() / 255 * (white - black) + black
        return torch.where(inside, values, _by_channel(self.fill)) if self.fill else values, inside

    def reframes(self) -> bool:
        """Say whether the result is cropped or padded, and not just the whole image."""
        sizes = (self.size_rule(torch.tensor(sides).double()) for sides in (WIDE, TALL))
        return any(self.canvas not in (None, tuple(size.tolist())) for size in sizes)

    def limits(self) -> list[str]:
        """Return conditions on `height` and `width`, if a thin image would grow without bound."""
        thin, thinner = (self.size_rule(torch.tensor([1.0, n]).double())[1] for n in (1e4, 1e5))
        is_cropped_first = self.canvas and isinstance(self.resample, FixedPoint)
        if not self.resample or is_cropped_first or thin == thinner:
            return []
        return list(ASPECT_LIMITS)

    def _places(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the resized image's size, and its rows and columns that make the result."""
        shape = image.shape[:2]
        size = self.size_rule(sides_of(image)).clamp(min=1).long()
        if self.canvas:
            start = ANCHORS[self.anchor]((size - torch.tensor(self.canvas)).float()).long()
            rows, columns = (torch.arange(n) + start[dim] for dim, n in enumerate(self.canvas))
        else:
            counts = [derived_size(side, None) for side in size] if self.resample else shape
            rows, columns = map(torch.arange, counts)
        return size, rows, columns


def _by_channel(values: Sequence[float]) -> Tensor:
    return torch.tensor(values)[:, None, None]


def _grey(image: Tensor) -> Tensor:
    """ITU-R 601 luma, in Pillow's 16 bits."""
    weights = torch.tensor([19595, 38470, 7471], dtype=torch.int32)
    luma = (image.int() * weights).sum(2, keepdim=True, dtype=torch.int32)
    return ((luma + 2**15) // 2**16).to(torch.uint8)
