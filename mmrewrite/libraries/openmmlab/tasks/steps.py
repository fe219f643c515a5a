"""State a test pipeline's transforms and the data preprocessor as `ImageSteps`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmrewrite import ConfigError
from mmrewrite.libraries.openmmlab.pipeline import Pipeline
from mmrewrite.plugins import ImageSteps

Translation = Callable[[ImageSteps, Any], ImageSteps]
SizeRule = Callable[[Tensor], Tensor]

_PACKAGES = ("mmcv", "mmengine", "mmdet", "mmpretrain", "mmseg")
_TRANSLATIONS: dict[str, Translation] = {}


def image_steps(pipeline: Pipeline) -> ImageSteps:
    """Return the steps, or raise a `ConfigError` that names the one that has no translation."""
    if not pipeline.steps:
        raise ConfigError("The model's config has no test pipeline. Give it a `test_pipeline`.")
    steps = ImageSteps().reorder()  # OpenMMLab reads BGR
    for step in (*pipeline.transforms, pipeline.preprocessor):
        kind = type(step)
        try:
            if kind.__module__.split(".")[0] not in _PACKAGES or kind.__name__ not in _TRANSLATIONS:
                raise ConfigError("Keep the preprocessing in your application.")
            steps = _TRANSLATIONS[kind.__name__](steps, step)
        except ConfigError as error:
            raise ConfigError(
                f"The preprocessing step {kind.__name__} can't be exported. {error}"
            ) from None
    return steps


def _translates(*names: str) -> Callable[[Translation], Translation]:
    def record(translation: Translation) -> Translation:
        _TRANSLATIONS.update(dict.fromkeys(names, translation))
        return translation

    return record


@_translates("PackInputs", "PackDetInputs", "PackSegInputs", "BaseDataPreprocessor")
def _unchanged(steps: ImageSteps, step: Any) -> ImageSteps:
    return steps


@_translates("LoadImageFromFile")
def _load(steps: ImageSteps, step: Any) -> ImageSteps:
    if step.color_type.startswith("grayscale"):
        steps = steps.map(_grey)
    return steps.map(Tensor.float) if step.to_float32 else steps


def _grey(pixels: Tensor) -> Tensor:
    """OpenCV's luma of BGR, in 15 bits."""
    luma = (pixels.long() * torch.tensor([3735, 19235, 9798])).sum(2, keepdim=True)
    return ((luma + 2**14) // 2**15).to(torch.uint8)


def _resized(steps: ImageSteps, step: Any, size: SizeRule) -> ImageSteps:
    library = "pillow" if getattr(step, "backend", None) == "pillow" else "opencv"
    return steps.resize(size, step.interpolation or "bilinear", library)


def _pair(width_and_height: Any) -> Tensor:
    return torch.tensor(tuple(width_and_height)[::-1], dtype=torch.float64)


def _ratio(length: float, side: Tensor) -> Tensor:
    """`length / side`, which torch would compute by a reciprocal, and round otherwise."""
    return torch.full_like(side, length) / side


def _within(sides: Tensor, bounds: Tensor, half: float = 0.5) -> Tensor:
    """Keep the ratio, with the longer side within the larger bound and the other in the other."""
    factor = torch.minimum(bounds.max() / sides.max(), bounds.min() / sides.min())
    return (sides * factor + half).floor()


@_translates("Resize", "FixScaleResize")
def _resize(steps: ImageSteps, step: Any) -> ImageSteps:
    half = 0.5 if type(step).__name__ == "Resize" else 0.0

    def size(sides: Tensor) -> Tensor:
        asked = (
            _pair(step.scale) if step.scale else (sides * _pair(step.scale_factor) + 0.5).floor()
        )
        return _within(sides, asked, half) if step.keep_ratio else asked

    return _resized(steps, step, size)


@_translates("ResizeEdge")
def _resize_edge(steps: ImageSteps, step: Any) -> ImageSteps:
    def size(sides: Tensor) -> Tensor:
        edges = {"short": sides.min(), "long": sides.max(), "height": sides[0], "width": sides[1]}
        return (step.scale * sides / edges[step.edge]).floor()

    return _resized(steps, step, size)


@_translates("ResizeShortestEdge")
def _resize_shortest_edge(steps: ImageSteps, step: Any) -> ImageSteps:
    shorter = step.scale if isinstance(step.scale, int) else min(step.scale)

    def size(sides: Tensor) -> Tensor:
        asked = torch.where(sides == sides.min(), shorter, _ratio(shorter, sides.min()) * sides)
        if step.max_size:
            asked = asked * _ratio(step.max_size, asked.max()).clamp(max=1)
        asked = (asked + 0.5).floor()
        return _within(sides, asked) if step.resize.keep_ratio else asked

    return _resized(steps, step.resize, size)


@_translates("ResizeToMultiple")
def _resize_to_multiple(steps: ImageSteps, step: Any) -> ImageSteps:
    return _resized(steps, step, lambda x: (x / step.size_divisor).ceil() * step.size_divisor)


@_translates("Pad")
def _pad(steps: ImageSteps, step: Any) -> ImageSteps:
    if step.padding_mode != "constant":
        raise ConfigError(f"Its padding_mode is {step.padding_mode}, and must be constant.")
    value = step.pad_val.get("img", 0)
    if isinstance(value, float):
        value = (value, 0, 0)  # as OpenCV reads a lone number
    size: Any = step.size and tuple(step.size)[::-1]
    if step.pad_to_square:
        size = lambda sides: sides.max().expand(2)  # noqa: E731
    return steps.pad(size, value, multiple_of=step.size_divisor or 1)


@_translates("CenterCrop")
def _center_crop(steps: ImageSteps, step: Any) -> ImageSteps:
    width, height = step.crop_size
    if step.auto_pad:
        if step.pad_cfg.keys() - {"type"}:
            raise ConfigError("Its pad_cfg must be the default.")
        steps = steps.pad((height, width))
    return steps.crop((height, width))


@_translates("EfficientNetCenterCrop")
def _crop_and_resize(steps: ImageSteps, step: Any) -> ImageSteps:
    share = step.crop_size / (step.crop_size + step.crop_padding)
    steps = steps.crop(lambda sides: (share * sides.min()).expand(2))
    return _resized(steps, step, lambda sides: torch.full_like(sides, step.crop_size))


@_translates("Normalize")
def _normalize(steps: ImageSteps, step: Any) -> ImageSteps:
    steps = steps.reorder() if step.to_rgb else steps
    return steps.normalize(step.mean.tolist(), step.std.tolist())


def _normalized(steps: ImageSteps, step: Any, swaps: bool) -> ImageSteps:
    steps = steps.map(lambda pixels: pixels.flip(2)) if swaps else steps  # also if it is grey
    if not step._enable_normalize:
        return steps.map(Tensor.float)
    return steps.normalize(step.mean.flatten().tolist(), step.std.flatten().tolist())


@_translates("ImgDataPreprocessor", "DetDataPreprocessor", "ClsDataPreprocessor")
def _preprocessor(steps: ImageSteps, step: Any) -> ImageSteps:
    swaps = step.to_rgb if hasattr(step, "to_rgb") else step._channel_conversion
    steps, divisor = _normalized(steps, step, swaps), step.pad_size_divisor
    return steps.pad(None, step.pad_value, multiple_of=divisor) if divisor > 1 else steps


@_translates("SegDataPreProcessor")
def _segmentation_preprocessor(steps: ImageSteps, step: Any) -> ImageSteps:
    steps = _normalized(steps, step, step.channel_conversion)
    if not (cfg := step.test_cfg):
        return steps
    return steps.pad(cfg.get("size"), step.pad_val, multiple_of=cfg.get("size_divisor") or 1)
