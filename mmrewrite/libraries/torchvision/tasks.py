"""The image tasks for torchvision's classifiers, detectors and segmentation models."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from mmrewrite.plugins import ImageClassifier, ImageSegmenter, ObjectDetector, SourcedTask


def tasks_of(module: nn.Module, family: str, weights: Any) -> list[SourcedTask]:
    """`weights` are the published ones, which say what the transform and the classes are."""
    task: _Classifier | _Segmenter | _Detector
    if family == "detection":
        task = _Detector(module)
    elif weights is None or family in ("video", "optical_flow"):
        return []
    else:
        task = (_Segmenter if family == "segmentation" else _Classifier)(
            module, weights.transforms()
        )
    task.weights = weights
    return [task]


class _Categories:
    weights: Any

    def published_labels(self) -> Sequence[str]:
        return list(self.weights.meta["categories"]) if self.weights else ()


class _Classifier(_Categories, ImageClassifier):
    pass


class _Segmenter(_Categories, ImageSegmenter):
    outputs = ("out",)


class _Detector(_Categories, ObjectDetector):
    """The model resizes, decodes and suppresses by itself."""

    def __init__(self, model: Any):
        from torchvision.transforms.functional import to_tensor

        super().__init__(model, to_tensor)
        self.value_ranges = {"images.0": (0, 1)}
        self.threshold = getattr(getattr(model, "roi_heads", model), "score_thresh", 0.0)

    def arguments(self, pixels: Tensor, inside: Tensor) -> dict[str, Any]:
        return {"images": [pixels]}

    @cached_property
    def class_count(self) -> int:
        model: Any = self.model
        if hasattr(model, "roi_heads"):
            return int(model.roi_heads.box_predictor.cls_score.out_features)
        head = model.head.classification_head
        return int(head.num_classes if hasattr(head, "num_classes") else head.num_columns)
