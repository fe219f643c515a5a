"""object-detection for YOLO's detection, segmentation and pose models, as `predict` does it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from mmrewrite import Axis
from mmrewrite.libraries.ultralytics.loading import import_ultralytics
from mmrewrite.libraries.ultralytics.masks import image_masks
from mmrewrite.libraries.ultralytics.network import Network, letterboxed, stride_of
from mmrewrite.libraries.ultralytics.suppression import CLASS_SPACING, best_boxes, confident_rows
from mmrewrite.plugins import ImageSteps, ObjectDetector, import_library

_PREDICTORS = {
    "detect": "DetectionPredictor",
    "segment": "SegmentationPredictor",
    "pose": "PosePredictor",
}
_GREY = 114


def _fitted(sides: Tensor, frame: Tensor) -> Tensor:
    return (sides * (frame / sides).min()).round().clamp(min=1)


class _Letterbox(ImageSteps):
    def placement(self, sides: Tensor) -> Any:
        """`predict` infers the place from the padded size, which can be off by a pixel or two."""
        place = super().placement(sides)
        extent = _fitted(place.sides, place.canvas)
        return place._replace(start=((place.canvas - extent) / 2).floor(), extent=extent)


def _kind_of(model: Any) -> str:
    """Return Ultralytics' name for the task. A rotated box has an angle, which `ne` counts."""
    head = model.model[-1]
    if not hasattr(head, "reg_max") or hasattr(head, "ne"):
        return "other"
    return "segment" if hasattr(head, "proto") else "pose" if hasattr(head, "nk") else "detect"


class Detector(ObjectDetector):
    """Letterbox, the network, suppression, and the way back to the image's pixels."""

    @staticmethod
    def fits(model: Any) -> bool:
        return _kind_of(model) in _PREDICTORS and model.yaml.get("channels", 3) == 3

    def __init__(self, network: Network, options: Mapping[str, Any]):
        super().__init__(network)
        self.yolo, self.options, self.threshold = network.model, options, options["conf"]
        self.head, self.kind = self.yolo.model[-1], _kind_of(self.yolo)
        self.has_rows = bool(getattr(self.head, "end2end", False))  # and needs no suppression
        self.stride = stride_of(self.yolo) if options["rect"] else None
        self.outputs = ("output0", "output1") if self.kind == "segment" else ("output0",)
        if self.stride:
            axes = {1 if self.has_rows else 2: "anchors"}, {2: "mask_height", 3: "mask_width"}
            self.output_axes = dict(zip(self.outputs, axes, strict=False))
        frame = tuple(options["imgsz"])
        self.steps = self.letterbox = (
            _Letterbox()
            .resize(lambda sides: _fitted(sides, torch.tensor(frame, dtype=torch.float64)))
            .pad(None if self.stride else frame, _GREY, multiple_of=self.stride or 1, centred=True)
            .normalize(0, 255)
        )

    def transform(self, image: Any) -> Tensor:
        return letterboxed(image, self.options["imgsz"], self.stride)

    def input_axes(self, arguments: dict[str, Any]) -> Mapping[str, Mapping[int, Any]]:
        names = {2: "height", 3: "width"}
        step = stride_of(self.yolo)
        return {"images": {dim: Axis(name, multiple_of=step) for dim, name in names.items()}}

    @cached_property
    def class_count(self) -> int:
        return int(self.head.nc)

    def published_labels(self) -> Sequence[str]:
        names = self.yolo.names
        return [str(names[index]) for index in range(len(names))]

    def decode(self, outputs: dict[str, Any], size: Tensor) -> Mapping[str, Tensor]:
        import_library("torchvision")  # which defines the operator for suppression
        table, options = outputs["output0"][0], self.options
        most, classes = options["max_det"], options["classes"]
        if self.has_rows:
            rows = confident_rows(table, self.threshold, most, classes)
        else:
            spacing = 0 if options["agnostic_nms"] else CLASS_SPACING
            rows = best_boxes(
                table, self.class_count, self.threshold, options["iou"], most, classes, spacing
            )
        found = {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5].long()}
        if self.kind == "segment":
            prototypes = outputs["output1"][0]
            masks = rows[:, 6:] @ prototypes.flatten(1)
            found["masks"] = masks.unflatten(1, prototypes.shape[1:])
        if self.kind == "pose":
            found["keypoints"] = _with_visibility(rows[:, 6:].unflatten(1, self.head.kpt_shape))
        return found

    def refine(self, found: dict[str, Tensor], image: Tensor) -> Mapping[str, Tensor]:
        """`predict` drops a detection whose mask is empty, so the masks are finished here."""
        if found.pop("mask_boxes", None) is None:
            return found
        size = image.shape[0], image.shape[1]
        sides = torch.stack([torch.scalar_tensor(side, dtype=torch.int64) for side in size])
        extent = self.letterbox.placement(sides).extent
        found["masks"] = image_masks(found["masks"], found["boxes"], size, extent)
        kept = found["masks"].flatten(1).any(1).nonzero()[:, 0]
        return {name: rows[kept] for name, rows in found.items()}

    def detect(self, image: np.ndarray) -> Mapping[str, Tensor]:
        (result,) = self._predictor(source=np.ascontiguousarray(image[..., ::-1]))
        boxes = result.boxes.cpu()
        found = {"boxes": boxes.xyxy, "scores": boxes.conf, "labels": boxes.cls.long()}
        if result.masks is not None:
            found["masks"] = result.masks.data.cpu().bool()
        if result.keypoints is not None:
            found["keypoints"] = _with_visibility(result.keypoints.data.cpu())
        return found

    @cached_property
    def _predictor(self) -> Any:
        """What `YOLO.predict` calls, on a copy of the model, with masks of the image's size.

        The copy isn't fused or reordered, so that it rounds as the model does and no tie turns.
        """
        kind = getattr(import_ultralytics(f"models.yolo.{self.kind}"), _PREDICTORS[self.kind])
        fixed = {"mode": "predict", "batch": 1, "save": False, "verbose": False, "device": "cpu"}
        fixed |= {"nms": False if self.has_rows else None, "channels_last": False}
        known = import_ultralytics("utils").DEFAULT_CFG_DICT
        fixed = {name: value for name, value in fixed.items() if name in known}
        predictor = kind(overrides={**self.options, **fixed, "retina_masks": True})
        threads = torch.get_num_threads()
        try:
            with mock.patch.object(type(self.yolo), "fuse", lambda model, **_: model):
                predictor.setup_model(self.yolo, verbose=False)
        finally:
            torch.set_num_threads(threads)
        return predictor


def _with_visibility(points: Tensor) -> Tensor:
    """Where the model gives only x and y, every point counts as visible."""
    return torch.nn.functional.pad(points, (0, 3 - points.shape[-1]), value=1.0)
