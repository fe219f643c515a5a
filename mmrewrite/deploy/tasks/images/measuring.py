"""Find the `Preprocessing` that does what a library's transform does, by trying it on test images.

A transform works on Pillow images and Python numbers, and can't be exported. But it is nearly
always a resize, a crop or padding, and a normalisation, whose numbers show in what it gives.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mmrewrite.deploy.tasks.images import sizing
from mmrewrite.deploy.tasks.images.preprocessing import ANCHORS, Preprocessing
from mmrewrite.deploy.tasks.images.resampling import (
    FILTERS,
    FixedPoint,
    Interpolate,
    pillow_reorders,
)
from mmrewrite.deploy.tasks.images.sizing import Sides, SizeRule
from mmrewrite.deploy.tasks.images.steps import ImageSteps
from mmrewrite.errors import ExportError

Transform = Callable[[Image.Image], Tensor]  # to C x H x W

_RANDOM: list[Sides] = [
    (h, w) for h, w in np.random.default_rng(0).integers(24, 400, (600, 2)).tolist()
]
_SIZES = [
    sizing.SQUARE,
    sizing.WIDE,
    sizing.TALL,
    (480, 640),
    (1080, 1920),
    (1024, 683),
    *_RANDOM[:18],
]
_LEVELS = 2.5  # of 255; without AVX2 or NEON, torch resizes in float and rounds once


class _Trial(NamedTuple):
    resized: Sides
    resample: FixedPoint | Interpolate | None
    shape: torch.Size


def measure(transform: Transform, longest: int | None = None) -> Preprocessing:
    """Return steps that give the transform's values on test images, or raise `ExportError`.

    `longest` is the limit on the longer side, where the library states one.
    """
    tried = {sides: _watch(transform, sides) for sides in _SIZES}
    trials = {sides: trial for sides, trial in tried.items() if trial}
    shapes = {trial.shape[1:] for trial in trials.values()}
    canvas = (min(shapes)[0], min(shapes)[1]) if len(shapes) == 1 else None
    if canvas is None and any(trial.shape[1:] != trial.resized for trial in trials.values()):
        raise _unknown("crops or pads to a size that varies")
    rule = _size_rule(transform, trials, longest)
    steps = Preprocessing(rule, trials[sizing.SQUARE].resample, canvas, *_colours(transform))
    images = [_noise(sides) for sides in (*list(trials)[:4], *_placements(rule, canvas))]
    pairs = [(torch.tensor(image), transform(Image.fromarray(image))) for image in images]
    for anchor in ANCHORS if canvas else [steps.anchor]:
        if found := _confirmed(replace(steps, anchor=anchor), pairs):
            return found
    raise _unknown("does more than resize, crop, pad and normalise")


def require_same_pixels(
    steps: ImageSteps, transform: Transform, images: Sequence[np.ndarray]
) -> None:
    """Raise `ExportError` unless the steps that a library states give its transform's values."""
    black, white = (steps(torch.full((*sizing.SQUARE, 3), n).byte())[0] for n in (0, 255))
    level = (white - black).abs().amax((1, 2), keepdim=True) / 255
    for image in images:
        actual, expected = steps(torch.tensor(image))[0], transform(Image.fromarray(image))
        if actual.shape != expected.shape or ((actual - expected).abs() > _LEVELS * level).any():
            height, width, _ = image.shape
            raise _unknown(f"differs from its stated steps on an image of {width}x{height}")


def _unknown(deed: str) -> ExportError:
    return ExportError(
        f"The model's preprocessing {deed}, so it can't be exported as a step. Deploy without "
        "--task, and keep the preprocessing in your application."
    )


class _Interpolations(TorchFunctionMode):
    def __init__(self, resizes: list[Any]):
        super().__init__()
        self.resizes = resizes

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is F.interpolate:
            options = {key: kwargs[key] for key in ("mode", "align_corners", "antialias")}
            is_fixed = result.dtype is torch.uint8 and options["antialias"]
            resample = FixedPoint(options["mode"], True) if is_fixed else Interpolate(options)
            self.resizes.append((tuple(result.shape[-2:]), resample))
        return result


def _watch(transform: Transform, sides: Sides) -> _Trial | None:
    """Run the transform on a blank image, and see how it has Pillow or torch resize that.

    Return None if it refuses an image of this shape, as when a side would round to 0.
    """
    resizes: list[Any] = []
    original, reorders = Image.Image.resize, pillow_reorders()

    def resize(
        image: Image.Image, size: Sides, resample: int | None = None, *a: Any, **k: Any
    ) -> Any:
        name = "bicubic" if resample is None else Image.Resampling(resample).name.lower()
        resizes.append(((size[1], size[0]), FixedPoint(name, False, reorders)))
        return original(image, size, resample, *a, **k)

    try:
        with mock.patch.object(Image.Image, "resize", resize), _Interpolations(resizes):
            shape = transform(Image.new("RGB", sides[::-1])).shape
    except ValueError:
        if sides == sizing.SQUARE:
            raise
        return None
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise _unknown(f"gives the shape {list(shape)}, and not that of one RGB or grey image")
    if len(resizes) > 1:
        raise _unknown("resizes more than once")
    resized, resample = resizes[0] if resizes else (sides, None)
    if isinstance(resample, FixedPoint) and resample.filter not in FILTERS:
        raise _unknown(f"resizes with Pillow's {resample.filter} filter")
    return _Trial(resized, resample, shape)


def _size_rule(
    transform: Transform, trials: Mapping[Sides, _Trial], longest: int | None
) -> SizeRule:
    """Return a rule that gives the trials' sizes. Where two such rules differ, ask again."""
    square = trials[sizing.SQUARE].resized
    wide, tall = (trials[x].resized if x in trials else square for x in (sizing.WIDE, sizing.TALL))
    rules = list(sizing.candidates(square, wide, tall, longest))
    for sides in (*trials, *_RANDOM):
        is_telling = rules[1:] and len({_sized(rule, sides) for rule in rules}) > 1
        if trial := trials.get(sides) or (_watch(transform, sides) if is_telling else None):
            rules = [rule for rule in rules if _sized(rule, sides) == trial.resized]
    if not rules:
        raise _unknown("chooses the image's size by a rule of its own")
    return rules[0]


def _sized(rule: SizeRule, sides: Sides) -> tuple[int, ...]:
    return tuple(rule(torch.tensor(sides).double()).long().tolist())


def _placements(rule: SizeRule, canvas: Sides | None) -> list[Sides]:
    """Return a size for each way in which the canvas's place can round, in cropping and padding."""
    kinds: dict[tuple[int, bool, int], Sides] = {}
    for sides in _RANDOM if canvas else ():
        for dim, excess in enumerate(np.subtract(_sized(rule, sides), canvas or 0).tolist()):
            kinds.setdefault((dim, excess < 0, excess % 4), sides)
    return list(dict.fromkeys(kinds.values()))


def _colours(transform: Transform) -> tuple[list[int] | None, list[float], list[float]]:
    """Return the order of the channels, and their values for black and for white."""

    def value(*colour: int) -> Tensor:
        values = transform(Image.new("RGB", sizing.SQUARE, colour)).float()
        return values[:, values.shape[1] // 2, values.shape[2] // 2]

    black, white = value(0, 0, 0), value(255, 255, 255)
    order = ((value(0, 100, 200) - black) / (white - black) * 2.55).nan_to_num().round().clamp(0, 2)
    return order.long().tolist() if len(black) == 3 else None, black.tolist(), white.tolist()


def _noise(sides: Sides) -> np.ndarray:
    return np.random.default_rng(sides).integers(0, 256, (*sides, 3), dtype=np.uint8)


def _confirmed(
    steps: Preprocessing, pairs: Sequence[tuple[Tensor, Tensor]]
) -> Preprocessing | None:
    """Return the steps, with the padding's colour, if they map each image to what is expected."""
    level = (torch.tensor(steps.white) - torch.tensor(steps.black)).abs()[:, None, None] / 255
    for image, expected in pairs:
        actual, inside = steps(image)
        if not steps.fill and not inside.all():
            steps = replace(steps, fill=expected[:, ~inside][:, 0].float().tolist())
            actual, _ = steps(image)
        if not ((actual - expected).abs() <= _LEVELS * level).all():
            return None
    return steps
