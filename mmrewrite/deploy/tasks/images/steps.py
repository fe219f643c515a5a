"""Preprocessing that a library states step by step, and the way back to the image's pixels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mmrewrite.capture.sizes.derived_sizes import derived_size, untraced
from mmrewrite.deploy.tasks.images import opencv, resampling
from mmrewrite.deploy.tasks.images.preprocessing import ASPECT_LIMITS
from mmrewrite.deploy.tasks.images.sizing import SQUARE, TALL, WIDE, Sides, SizeRule, sides_of
from mmrewrite.errors import ConfigError

_TRIED = (SQUARE, WIDE, TALL, (480, 640), (333, 251), (150, 403), (1081, 1923), (3000, 2000))


class Placement(NamedTuple):
    """Where an image lies in the network's input. Each is a float64 pair, rows first."""

    sides: Tensor  # of the image as it was given
    start: Tensor  # of the image in the input; negative where it is cropped
    extent: Tensor  # of the image in the input
    canvas: Tensor  # the input's size

    def to_image(self, points: Tensor) -> Tensor:
        """Map x, y pairs along the last axis from the input's pixels to the image's."""
        pairs = points.shape[-1] // 2
        start, scale = (x.flip(0).repeat(pairs) for x in (self.start, self.extent / self.sides))
        return (points - start.float()) / scale.float()

    def clipped(self, points: Tensor) -> Tensor:
        """Move x, y pairs along the last axis into the image."""
        limit = self.sides.flip(0).repeat(points.shape[-1] // 2)
        return torch.minimum(points.clamp(min=0), limit.float())


@dataclass(frozen=True)
class _Step:
    """`size` is None where the size stays. A step with `start` crops or pads, and else resizes."""

    apply: Callable[..., Tensor]
    size: SizeRule | None = None
    start: SizeRule | None = None  # of the image in the result, from the size before

    def placed(self, before: Placement) -> Placement:
        if self.size is None:
            return before
        sides, start, extent, canvas = before
        size = self.size(canvas).clamp(min=1)
        if self.start:
            return Placement(sides, start + self.start(canvas), extent, size)
        return Placement(sides, start * size / canvas, extent * size / canvas, size)


class ImageSteps:
    """The steps from a `uint8` RGB image to a network's input. Each method returns one step more.

    A `size` is a height and a width, or a function from the present ones to the new ones, as
    float64 tensors of two whole numbers. It is exported, so it computes with torch.
    """

    _steps: tuple[_Step, ...] = ()

    def resize(
        self, size: Sides | SizeRule, filter: str = "bilinear", library: str = "opencv"
    ) -> ImageSteps:
        """Resize as "opencv" (nearest, bilinear, bicubic) or "pillow" (the last two, lanczos)."""
        known = {"opencv": opencv.FILTERS, "pillow": resampling.FILTERS}
        if filter not in known.get(library, ()):
            kinds = "; ".join(f"{name}'s {', '.join(each)}" for name, each in known.items())
            raise ConfigError(f"A step can't resize with {library}'s {filter}. There are {kinds}.")
        resample = (
            opencv.OpenCV(filter)
            if library == "opencv"
            else resampling.FixedPoint(filter, False, resampling.pillow_reorders())
        )
        return self._then(_Step(resample, _rule(size)))

    def pad(
        self,
        size: Sides | SizeRule | None = None,
        value: float | Sequence[float] = 0,
        *,
        multiple_of: int = 1,
        centred: bool = False,
    ) -> ImageSteps:
        """Pad to at least `size`, and then to a multiple, with a value or one for each channel.

        The padding is to the right and below. If `centred`, only its larger half is.
        """

        def padded(sides: Tensor) -> Tensor:
            least = sides if size is None else torch.maximum(sides, _rule(size)(sides))
            return (least / multiple_of).ceil() * multiple_of

        def start(sides: Tensor) -> Tensor:
            return ((padded(sides) - sides) / 2).floor() if centred else torch.zeros_like(sides)

        return self._then(_Step(partial(_reframe, value), padded, start))

    def crop(self, size: Sides | SizeRule) -> ImageSteps:
        """Keep at most `size` of the centre. Its start is rounded as by Python's `round`."""

        def cropped(sides: Tensor) -> Tensor:
            return torch.minimum(sides, _rule(size)(sides))

        def start(sides: Tensor) -> Tensor:
            return -((sides - cropped(sides)) / 2).round()

        return self._then(_Step(partial(_reframe, None), lambda x: cropped(x).floor(), start))

    def reorder(self, channels: Sequence[int] = (2, 1, 0)) -> ImageSteps:
        """Pick channels by index. The default turns RGB into BGR, and back."""
        return self.map(lambda pixels: pixels.index_select(2, torch.tensor(channels)))

    def normalize(self, mean: float | Sequence[float], std: float | Sequence[float]) -> ImageSteps:
        """Compute `(pixels - mean) / std` in float32, on the scale of 0 to 255."""
        return self.map(lambda pixels: (pixels.float() - _values(mean)) / _values(std))

    def map(self, function: Callable[[Tensor], Tensor]) -> ImageSteps:
        """Apply a function of the H x W x C pixels that keeps their height and width."""
        return self._then(_Step(function))

    def _then(self, step: _Step) -> ImageSteps:
        return self._of(*self._steps, step)

    @classmethod
    def _of(cls, *steps: _Step) -> ImageSteps:
        made = cls()
        made._steps = steps
        return made

    def __call__(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """From `uint8` H x W x 3, return the C x H x W values, and which of them are no padding."""
        pixels, place = image, _whole(sides_of(image))
        for number, step in enumerate(self._steps, 1):
            before, place = place, step.placed(place)
            if step.size is None:
                pixels = step.apply(pixels)
                continue
            counts = self._of(*self._steps[:number]).canvas or _counts(place.canvas)
            lines = [torch.arange(count) for count in counts]
            if step.start:
                start = (place.start - before.start).round().long()
                lines = [line - start[dim] for dim, line in enumerate(lines)]
            pixels = step.apply(pixels, (before if step.start else place).canvas.long(), lines)
        centres = [
            torch.arange(count) + 0.5 - place.start[n] for n, count in enumerate(pixels.shape[:2])
        ]
        return pixels.permute(2, 0, 1).float(), _within(centres, place.extent)

    def placement(self, sides: Tensor) -> Placement:
        """Return where an image of this height and width ends up in the network's input."""
        place = _whole(sides.double())
        for step in self._steps:
            place = step.placed(place)
        return place

    def _tried(self, sizes: Sequence[Sides] = _TRIED) -> list[Placement]:
        with untraced():
            return [self.placement(torch.tensor(sides)) for sides in sizes]

    def _sizes(self, sizes: Sequence[Sides] = _TRIED) -> list[Sides]:
        with untraced():
            return [(int(x.canvas[0]), int(x.canvas[1])) for x in self._tried(sizes)]

    @property
    def canvas(self) -> Sides | None:
        """The input's height and width, or None if they follow the image's."""
        first, *others = set(self._sizes())
        return None if others else first

    def crops(self) -> bool:
        """Say whether a part of the image may be lost."""
        return any((x.extent > x.canvas + 1e-6).any() for x in self._tried())

    def limits(self) -> list[str]:
        """Return conditions on `height` and `width`, if a thin image would grow without bound."""
        for number in range(1, len(self._steps) + 1):
            thin, thinner = self._of(*self._steps[:number])._sizes([(1, 10**4), (1, 10**5)])
            if thinner[0] * thinner[1] > max(thin[0] * thin[1], 10**5 * 1024):
                return list(ASPECT_LIMITS)
            if thinner[1] > max(thin[1], 2 * 10**5):
                return list(ASPECT_LIMITS)
        return []


def _whole(sides: Tensor) -> Placement:
    return Placement(sides, torch.zeros_like(sides), sides, sides)


def _rule(size: Sides | SizeRule) -> SizeRule:
    return size if callable(size) else lambda sides: torch.tensor(size, dtype=torch.float64)


def _counts(size: Tensor) -> list[int]:
    return [derived_size(side, None) for side in size.long()]


def _values(values: float | Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


def _within(lines: Sequence[Tensor], size: Tensor) -> Tensor:
    rows, columns = ((line >= 0) & (line < size[dim]) for dim, line in enumerate(lines))
    return rows[:, None] & columns


def _reframe(
    value: float | Sequence[float] | None, pixels: Tensor, size: Tensor, lines: Sequence[Tensor]
) -> Tensor:
    """Return these rows and columns of an image of `size`, with `value` beyond its edges."""
    for dim, line in enumerate(lines):
        pixels = pixels.index_select(dim, torch.minimum(line.clamp(min=0), size[dim] - 1))
    if value is None:
        return pixels
    return torch.where(_within(lines, size)[..., None], pixels, _values(value).to(pixels.dtype))
