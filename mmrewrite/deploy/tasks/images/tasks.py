"""A network between a library's transform and its post-processing, as each of the image tasks."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mmrewrite.capture.inputs import positional_names
from mmrewrite.capture.sizes.derived_sizes import derived_size
from mmrewrite.deploy.sources.base import Example
from mmrewrite.deploy.tasks.base import SourcedTask, TaskPart, require_one_each
from mmrewrite.deploy.tasks.images.measuring import measure, require_same_pixels
from mmrewrite.deploy.tasks.images.preprocessing import Preprocessing
from mmrewrite.deploy.tasks.images.sizing import sides_of
from mmrewrite.deploy.tasks.images.steps import ImageSteps, Placement
from mmrewrite.errors import ConfigError
from mmrewrite.runtime.tasks.classification import Scored, ranked
from mmrewrite.runtime.tasks.detection import Detection, detections
from mmrewrite.runtime.tasks.masks import Pasting
from mmrewrite.runtime.tasks.segmentation import Segments, segments
from mmrewrite.runtime.tasks.vision import used_outputs

Steps = Preprocessing | ImageSteps

_IMAGE_AXES = {"image": {0: "height", 1: "width"}}
_CLASSES_AT_ONCE = 8  # as the scores of 150 classes for a 12-megapixel photo take 7 GB


class _ImageTask(SourcedTask):
    """The parts are `preprocess`, `network` and `postprocess`. A library overrides what differs."""

    outputs: Sequence[str] = ()  # the entries of a dict that are used, or names for a tuple's
    output_axes: Mapping[str, Mapping[int, str]] = {}  # those of `outputs` that vary
    steps: ImageSteps | None = None  # what `transform` does; if None, that is measured
    value_ranges: Mapping[str, tuple[float, float]] = {}  # of the model's inputs

    def __init__(
        self,
        model: nn.Module,
        transform: Callable[[Image.Image], Tensor] | None = None,
        labels: Sequence[str] | None = None,
    ):
        self.model, self._transform, self._labels = model, transform, labels

    def transform(self, image: Image.Image) -> Tensor:
        """Return the library's C x H x W input for an RGB image."""
        if self._transform is None:
            raise ConfigError(f"{type(self).__name__} needs the model's transform. Pass it.")
        return self._transform(image)

    def longest_side(self) -> int | None:
        """Return the transform's limit on the longer side, where the library states one."""
        return None

    def arguments(self, pixels: Tensor, inside: Tensor) -> dict[str, Any]:
        """Return the model's arguments by name, given its input and where that is no padding."""
        return {positional_names(self.model, 1)[0]: pixels[None]}

    def call(self, image: np.ndarray) -> Any:
        """Return the model's result on the library's own preprocessing of an image."""
        pixels = self.transform(Image.fromarray(image))
        return self.model(*self.arguments(pixels, torch.ones_like(pixels[0]).bool()).values())

    def published_labels(self) -> Sequence[str]:
        """Return the classes of the published weights, which a fine-tuned model may not have."""
        return ()

    @cached_property
    def class_count(self) -> int:
        """The number of classes, by the model's own output."""
        with torch.no_grad():
            return self._scores(**self._used(self.call(self.examples()[0]))).shape[1]

    @cached_property
    def labels(self) -> Sequence[str]:
        """The given labels, or else the published ones if they fit, or else numbers."""
        if self._labels is not None:
            return require_one_each(self._labels, self.class_count)
        published = self.published_labels()
        fit = len(published) == self.class_count
        return published if fit else [str(index) for index in range(self.class_count)]

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        return {"outputs": list(self.outputs)}

    def examples(self) -> Sequence[np.ndarray]:
        return [_test_picture(*sides) for sides in ((480, 640), (333, 251), (150, 403))]

    def check_inputs(self, example: np.ndarray) -> Sequence[np.ndarray]:
        """Add a part of the example, as a detector finds nothing in a test picture."""
        height, width, _ = example.shape
        return [example[height // 7 :, : width - width // 3].copy(), *self.examples()[1:]]

    def parts(self, example: np.ndarray) -> Mapping[str, TaskPart]:
        steps, image = self._checked_steps(example), torch.tensor(example)

        def preprocess(image: Tensor) -> dict[str, Any]:
            return self.arguments(*steps(image))

        raw, limits = Example((image,), dynamic_axes=_IMAGE_AXES), steps.limits()
        arguments = preprocess(image)
        first, *rest = arguments
        axes = {} if steps.canvas else self.input_axes(arguments)
        network = Example((arguments[first],), {name: arguments[name] for name in rest}, axes)
        outputs = self._used(self.model(*network.args, **network.kwargs))
        last = self._postprocess(image, outputs, steps)
        return {
            "preprocess": TaskPart(preprocess, raw, conditions=limits),
            "network": TaskPart(self.model, network, "model", value_ranges=self.value_ranges),
            **({"postprocess": last} if last else {}),
        }

    def input_axes(self, arguments: dict[str, Any]) -> Mapping[str, Mapping[int, Any]]:
        """Return the network's dynamic axes, as names or `Axis`, where its input's size varies."""
        return _axes(arguments)

    def _checked_steps(self, example: np.ndarray) -> Steps:
        if self.steps is None:
            return measure(self.transform, self.longest_side())
        require_same_pixels(self.steps, self.transform, [example, *self.check_inputs(example)])
        return self.steps

    def _used(self, result: Any) -> dict[str, Any]:
        return used_outputs(result, list(self.outputs))

    def _scores(self, **outputs: Any) -> Tensor:
        scores, *others = outputs.values()
        if others or not isinstance(scores, Tensor):
            raise ConfigError(
                f"For {self.name} the model must return one tensor of scores, and this one returns "
                f"a {type(scores).__name__}. Wrap it in a module that picks the scores."
            )
        return scores

    def _require_whole_image(self, steps: Steps) -> None:
        """After measured steps, places are scaled back as if the network saw just the image."""
        if isinstance(steps, ImageSteps):
            return
        if steps.reframes() and self._transform:
            raise ConfigError(
                f"The transform crops or pads, so the results of {self.name} would be misplaced. "
                "Use one that only resizes."
            )
        if steps.reframes():
            warnings.warn(
                "The library crops or pads an image, and then stretches its result over the whole "
                "of it. The deployment does the same.",
                stacklevel=1,
            )

    @abstractmethod
    def _postprocess(self, image: Tensor, outputs: dict[str, Any], steps: Steps) -> TaskPart | None:
        """Return the last step, given an example and the first step."""


class ImageClassifier(_ImageTask):
    """image-classification for a model that maps a batch of images to a logit for each class.

    `transform` maps a Pillow image to a C x H x W tensor, as torchvision's transforms do. It may
    resize, crop or pad, and normalise. Without `labels`, the classes are numbered.
    """

    name = "image-classification"

    def activation(self, logits: Tensor) -> Tensor:
        """Return the scores of one image: their softmax, or the sigmoid of a lone logit."""
        return logits.softmax(-1) if len(logits) > 1 else logits.sigmoid()

    def answer(self, decoded: np.ndarray, top_k: int | None = None) -> list[Scored]:
        logits = self._scores(**self._used(self.call(decoded)))
        return ranked(self.labels, self.activation(logits[0]).numpy(), top_k)

    def _postprocess(self, image: Tensor, outputs: dict[str, Any], steps: Steps) -> TaskPart | None:
        def postprocess(**outputs: Tensor) -> dict[str, Tensor]:
            return {"scores": self.activation(self._scores(**outputs)[0])}

        return TaskPart(postprocess, Example((), outputs))


class ImageSegmenter(_ImageTask):
    """image-segmentation for a model that maps a batch of images to N x classes x H x W logits.

    These are stretched over the whole image, less the padding of any `steps`. The model may also
    give each pixel's class, as N x 1 x H x W integers. The arguments are `ImageClassifier`'s.
    """

    name = "image-segmentation"
    tolerance = 5e-3  # of the pixels: along a border, two classes tie

    def class_map(self, result: Any, height: int, width: int) -> Tensor:
        """Return the library's class for each pixel, given the model's result."""
        logits = self._scores(**self._used(result))
        if self.steps:
            logits = _unpadded(logits, self.steps.placement(torch.tensor([height, width])))
        if not logits.is_floating_point():
            return _nearest(logits[0, 0], (height, width))
        return F.interpolate(logits, (height, width), mode="bilinear")[0].argmax(0)

    def answer(self, decoded: np.ndarray) -> Segments:
        return segments(self.labels, self.class_map(self.call(decoded), *decoded.shape[:2]).numpy())

    def _postprocess(self, image: Tensor, outputs: dict[str, Any], steps: Steps) -> TaskPart | None:
        def postprocess(image: Tensor, **outputs: Tensor) -> dict[str, Tensor]:
            scores = self._scores(**outputs)
            if self.steps:
                scores = _unpadded(scores, self.steps.placement(sides_of(image)))
            if not scores.is_floating_point():
                return {"map": _nearest(scores[0, 0], image.shape[:2])}
            return {"map": _best_class(scores, image.shape[:2])}

        self._require_whole_image(steps)
        if self.steps and self.steps.crops():
            raise ConfigError("The steps crop the image, so some of its pixels would get no class.")
        axes = {} if steps.canvas else _axes(outputs, "rows", "columns")
        return TaskPart(postprocess, Example((image,), outputs, _IMAGE_AXES | axes))


class ObjectDetector(_ImageTask):
    """object-detection for a model that returns what torchvision's detectors do.

    That is a dict for each image, with `boxes` in its pixels, `scores`, `labels`, and any `masks`
    or `keypoints`. For another model, a subclass names its `outputs` and overrides `decode`.
    Detections count if they score above `threshold`, unless a call gives another.

    With `steps`, `decode` gives places in the network's input, which are mapped back to the image.
    Its `masks` may have any size: each is stretched over its row of `mask_boxes`, or else over the
    whole input. A mask is where that exceeds `mask_threshold`, and with `crops_masks` in its box.
    """

    name = "object-detection"
    threshold = 0.5
    mask_threshold = 0.5
    crops_masks = False
    clips = True  # whether boxes and keypoints are moved into the image, after `steps`
    tolerance = 1e-2  # of a score, or of the size of a box

    def decode(self, outputs: dict[str, Any], size: Tensor) -> Mapping[str, Tensor]:
        """Return such a dict, given the `outputs` by name and the image's height and width."""
        found: Mapping[str, Tensor] = outputs["output"][0]
        return found

    def refine(self, found: dict[str, Tensor], image: Tensor) -> Mapping[str, Tensor]:
        """Return the final dict, given the one in the pixels of the H x W x 3 `image`."""
        return found

    @cached_property
    def class_count(self) -> int:
        if self._labels is None:
            raise ConfigError("A detector's outputs don't show its classes. Pass their labels.")
        return len(self._labels)

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        masks = {"mask_threshold": self.mask_threshold, "crops_masks": self.crops_masks}
        return {
            "outputs": list(self.outputs),
            "threshold": self.threshold,
            **(masks if self.steps else {}),
        }

    def detect(self, image: np.ndarray) -> Mapping[str, Tensor]:
        """Return the library's own dict for an RGB image, in the image's pixels."""
        found = self._decoded(self._used(self.call(image)), torch.tensor(image.shape[:2]))
        return self.refine(found, torch.tensor(image))

    def answer(self, decoded: np.ndarray, threshold: float | None = None) -> list[Detection]:
        arrays = tree_map_only(Tensor, Tensor.numpy, dict(self.detect(decoded)))
        least = self.threshold if threshold is None else threshold
        return detections(self.labels, arrays, least, Pasting.of(decoded, self.settings))

    def _decoded(self, outputs: dict[str, Any], size: Tensor) -> dict[str, Tensor]:
        if self.steps is None:
            return dict(self.decode(outputs, size))
        place = self.steps.placement(size)
        found = dict(self.decode(outputs, place.canvas.long()))
        if "mask_boxes" in found:
            found["mask_boxes"] = place.to_image(found["mask_boxes"])
        elif "masks" in found:
            whole = F.pad(place.canvas.flip(0).float(), (2, 0))
            found["mask_boxes"] = place.to_image(whole).expand_as(found["boxes"])

        def moved(points: Tensor) -> Tensor:
            return place.clipped(place.to_image(points)) if self.clips else place.to_image(points)

        if (points := found.get("keypoints")) is not None:
            found["keypoints"] = torch.cat([moved(points[..., :2]), points[..., 2:]], -1)
        return found | {"boxes": moved(found["boxes"])}

    def _postprocess(self, image: Tensor, outputs: dict[str, Any], steps: Steps) -> TaskPart | None:
        def postprocess(image: Tensor, **outputs: Any) -> dict[str, Tensor]:
            return dict(self.refine(self._decoded(outputs, sides_of(image).long()), image))

        self._require_whole_image(steps)
        if self.outputs:
            axes = {**_IMAGE_AXES, **self.output_axes}
            return TaskPart(postprocess, Example((image,), outputs, axes))
        if isinstance(steps, ImageSteps):
            raise ConfigError("A detector with `steps` must name its `outputs`, and `decode` them.")
        if steps.resample:
            raise ConfigError(
                "The transform resizes, so the model's boxes are not in the image's pixels. Leave "
                "the resizing to the model, or scale the boxes back in `decode`."
            )
        return None


def _axes(
    tensors: dict[str, Any], height: str = "height", width: str = "width"
) -> dict[str, Mapping[int, str]]:
    """Name the last two axes of each tensor, or of the one in a list."""
    named = (
        (f"{name}.0", x[0]) if isinstance(x, list) else (name, x) for name, x in tensors.items()
    )
    return {name: {x.ndim - 2: height, x.ndim - 1: width} for name, x in named}


def _unpadded(scores: Tensor, place: Placement) -> Tensor:
    """Return the part of N x C x H x W scores for the whole input that the image covers."""
    size = [derived_size(side, None) for side in place.canvas.long()]
    if scores.is_floating_point():
        scores = F.interpolate(scores, size, mode="bilinear")
    for dim, length in enumerate(scores.shape[2:]):
        count = derived_size(place.extent[dim].round().clamp(min=1).long(), None)
        lines = torch.arange(count) + place.start[dim].long()
        scores = scores.index_select(2 + dim, (2 * lines + 1) * length // (2 * size[dim]))
    return scores


def _nearest(classes: Tensor, size: Sequence[int]) -> Tensor:
    """Resize a map, each pixel taking the class at its centre."""
    for dim, count in enumerate(size):
        index = (2 * torch.arange(count) + 1) * classes.shape[dim] // (2 * count)
        classes = classes.index_select(dim, index)
    return classes


def _best_class(logits: Tensor, size: Sequence[int]) -> Tensor:
    """The argmax of the resized logits, without holding all of those at once."""
    for start in range(0, logits.shape[1], _CLASSES_AT_ONCE):
        some = logits[:, start : start + _CLASSES_AT_ONCE]
        score, index = F.interpolate(some, tuple(size), mode="bilinear")[0].max(0)
        if not start:
            best, classes = score, index
        else:
            classes = torch.where(score > best, index + start, classes)
            best = torch.maximum(best, score)
    return classes


def _test_picture(height: int, width: int) -> np.ndarray:
    """Coloured ovals on a gradient, with some grain so that no two regions are equal."""
    random = np.random.default_rng((height, width))
    corners = Image.fromarray(random.integers(0, 256, (2, 2, 3), dtype=np.uint8))
    picture = corners.resize((width, height), Image.Resampling.BILINEAR)
    for x, y, size, *colour in random.random((9, 6)).tolist():
        fill = tuple(int(255 * value) for value in colour)
        box = (x - size / 4) * width, (y - size / 4) * height, x * width, y * height
        ImageDraw.Draw(picture).ellipse(box, fill)
    return (
        (np.array(picture) + random.normal(0, 6, (height, width, 3))).clip(0, 255).astype("uint8")
    )
