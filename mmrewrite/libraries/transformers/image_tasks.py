"""The image tasks for transformers' models, with the steps of their image processors."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from mmrewrite import ConfigError
from mmrewrite.plugins import (
    ImageClassifier,
    ImageSegmenter,
    ObjectDetector,
    SourcedTask,
    import_library,
    summarize,
)


def image_tasks(module: Any, name: str, trust_code: bool) -> Sequence[SourcedTask]:
    """Return the task that the model's head is named for."""
    classes = " ".join(kind.__name__ for kind in type(module).__mro__)
    if module.main_input_name != "pixel_values" and "pixel_values" not in _parameters(module):
        return []
    return [task(module, name, trust_code) for head, task in _HEADS.items() if head in classes]


def _parameters(module: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(module.forward).parameters


class _WithProcessor:
    """What the three tasks take from the image processor and the config."""

    def __init__(self, model: Any, name: str, trust_code: bool):
        super().__init__(model)  # type: ignore[call-arg]
        self._module, self._repository, self._trust_code = model, name, trust_code

    @cached_property
    def processor(self) -> Any:
        try:
            auto = import_library("transformers").AutoImageProcessor
            return auto.from_pretrained(self._repository, trust_remote_code=self._trust_code)
        except (OSError, ValueError, ImportError) as error:
            raise ConfigError(
                f"The image processor of {self._repository} can't be loaded "
                f"({summarize(error, 200)}). Save it beside the model, or deploy without --task."
            ) from error

    def _inputs(self, image: Any) -> dict[str, Tensor]:
        is_grey = getattr(self._module.config, "num_channels", 3) == 1
        made = self.processor(image.convert("L") if is_grey else image, return_tensors="pt")
        return {name: made[name] for name in _parameters(self._module) if name in made}

    @cached_property
    def _has_mask(self) -> bool:
        return "pixel_mask" in self._inputs(import_library("PIL.Image").new("RGB", (64, 64)))

    def transform(self, image: Any) -> Tensor:
        return self._inputs(image)["pixel_values"][0]

    def longest_side(self) -> int | None:
        return getattr(getattr(self.processor, "size", None), "longest_edge", None)

    def arguments(self, pixels: Tensor, inside: Tensor) -> dict[str, Any]:
        mask = {"pixel_mask": inside[None].long()} if self._has_mask else {}
        return {"pixel_values": pixels[None], **mask}

    def call(self, image: np.ndarray) -> Any:
        return self._module(**self._inputs(import_library("PIL.Image").fromarray(image)))

    def published_labels(self) -> Sequence[str]:
        names = self._module.config.id2label or {}
        return [str(names.get(index, index)) for index in range(max(names, default=-1) + 1)]


class _Classifier(_WithProcessor, ImageClassifier):
    outputs = ("logits",)

    def activation(self, logits: Tensor) -> Tensor:
        """As the image-classification pipeline chooses it."""
        problem = self._module.config.problem_type
        if problem == "multi_label_classification":
            return logits.sigmoid()
        return logits.clone() if problem == "regression" else super().activation(logits)


class _Segmenter(_WithProcessor, ImageSegmenter):
    outputs = ("logits",)

    def class_map(self, result: Any, height: int, width: int) -> Tensor:
        return self.processor.post_process_semantic_segmentation(result, [(height, width)])[0]


class _Detector(_WithProcessor, ObjectDetector):
    outputs = ("logits", "pred_boxes")

    @cached_property
    def class_count(self) -> int:
        return len(self.published_labels())

    def decode(self, outputs: dict[str, Any], size: Tensor) -> Mapping[str, Tensor]:
        found = self.processor.post_process_object_detection(
            SimpleNamespace(**outputs), threshold=-1.0, target_sizes=size[None]
        )
        boxes, scores, labels = (found[0][name] for name in ("boxes", "scores", "labels"))
        # Where all of a query's scores underflow, its best class is up to the softmax kernel.
        return {"boxes": boxes, "scores": scores, "labels": labels.where(scores > 1e-30, 0)}


_HEADS: Mapping[str, type[_Classifier | _Segmenter | _Detector]] = {
    "ForImageClassification": _Classifier,
    "ForSemanticSegmentation": _Segmenter,
    "ForObjectDetection": _Detector,
}
