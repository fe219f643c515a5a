"""The image tasks, around the outputs that `codebase_config.task` chooses.

The library's own answer is that of `predict`, on what the test pipeline makes of the image.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmrewrite import Axis, ConfigError
from mmrewrite.libraries.openmmlab.outputs.contract import codebase_config
from mmrewrite.libraries.openmmlab.outputs.segmentation import label_map
from mmrewrite.libraries.openmmlab.pipeline import Pipeline
from mmrewrite.libraries.openmmlab.tasks.steps import image_steps
from mmrewrite.plugins import (
    ImageClassifier,
    ImageSegmenter,
    ObjectDetector,
    SourcedTask,
    TaskPart,
    ranked,
)

Names = Callable[[int], Sequence[str]]  # from the number of classes


def tasks_of(model: Any, pipeline: Pipeline, names: Names) -> list[SourcedTask]:
    """Return the task that the model's base class is for, if there is one."""
    bases = {(kind.__module__.split(".")[0], kind.__name__) for kind in type(model).__mro__}
    return [task(model, pipeline, names) for base, task in _TASKS.items() if base in bases]


class _WithPipeline:
    """`_own` is the config's pipeline, and `_fitted` is that one adapted to the network's file."""

    model: Any
    class_count: Any
    outputs: Any = ("output",)

    def __init__(self, model: Any, pipeline: Pipeline, names: Names):
        super().__init__(model)  # type: ignore[call-arg]
        self._own = self._fitted = pipeline
        self._names, self._options = names, dict[str, Any]()

    def configure(self, cfg: Any, size: tuple[int, int] | None) -> list[str]:
        self._options = dict(codebase_config(cfg))
        if self._options.get("raw_outputs"):
            raise ConfigError("A task can't answer from raw outputs. Remove raw_outputs.")
        if size in (None, image_steps(self._own).canvas):
            return []
        self._fitted = self._own.stretched_to(size)
        return [
            f"The network takes only {size[1]}x{size[0]}, so the task stretches each image to that "
            "size. With dynamic height and width, it would follow the test pipeline."
        ]

    @cached_property
    def steps(self) -> Any:
        return image_steps(self._fitted)

    def transform(self, image: Any) -> Tensor:
        return self._inputs(np.array(image))[0]

    def input_axes(self, arguments: dict[str, Any]) -> Mapping[str, Mapping[int, Any]]:
        step = getattr(self._own.preprocessor, "pad_size_divisor", 1)
        axes = {2: Axis("height", multiple_of=step), 3: Axis("width", multiple_of=step)}
        return dict.fromkeys(arguments, axes)

    def parts(self, example: np.ndarray) -> Mapping[str, TaskPart]:
        parts = dict(super().parts(example))  # type: ignore[misc]
        return parts | {"network": replace(parts["network"], output_names=self.outputs)}

    def published_labels(self) -> Sequence[str]:
        return self._names(self.class_count)

    def _inputs(self, image: np.ndarray) -> Tensor:
        inputs: Tensor = self._fitted.of_image(image)["inputs"]
        return inputs

    def _predict(self, image: np.ndarray, pipeline: Pipeline | None = None) -> Any:
        with torch.no_grad():
            return self.model(**(pipeline or self._own).of_image(image), mode="predict")[0]

    def _resized_shape(self, image: np.ndarray) -> tuple[int, int]:
        """Return the image's height and width in the network's input, by the library's account."""
        factors = self._fitted.of_image(image)["data_samples"][0].get("scale_factor", (1, 1))
        return round(image.shape[0] * factors[1]), round(image.shape[1] * factors[0])


class _Classifier(_WithPipeline, ImageClassifier):  # type: ignore[override]
    codebase_task = "Classification"
    approximation = "the fixed size"

    @cached_property
    def class_count(self) -> int:
        return len(self._predict(self.examples()[0]).pred_score)

    def activation(self, logits: Tensor) -> Tensor:
        return logits.clone()  # the network gives scores

    def answer(self, decoded: np.ndarray, top_k: int | None = None) -> Any:
        return ranked(self.labels, self._predict(decoded).pred_score.numpy(), top_k)

    def approximate(self, decoded: np.ndarray) -> Any:
        return ranked(self.labels, self._predict(decoded, self._fitted).pred_score.numpy())


class _Segmenter(_WithPipeline, ImageSegmenter):  # type: ignore[override]
    codebase_task = "Segmentation"
    approximation = "the size of the network's map"

    @cached_property
    def class_count(self) -> int:
        return max(2, len(self._predict(self.examples()[2]).seg_logits.data))

    def answer(self, decoded: np.ndarray) -> Any:
        return self._segments(self._predict(decoded).pred_sem_seg.data[0])

    def approximate(self, decoded: np.ndarray) -> Any:
        """The library resizes the logits to the image, where a file may give only the classes."""
        batch, size = self._fitted.of_image(decoded), decoded.shape[:2]
        height, width = batch["data_samples"][0].img_shape[:2]
        whole: Any = label_map(self.model, batch["inputs"], self._options)
        found = whole[..., :height, :width]
        if found.is_floating_point():
            return self._segments(F.interpolate(found, size, mode="bilinear")[0].argmax(0))
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for new, old in zip(size, (height, width), strict=True)
        )
        return self._segments(found[0, 0][rows][:, columns])

    def _segments(self, classes: Tensor) -> Any:
        return {"labels": list(self.labels), "map": classes.long().tolist()}


class _Detector(_WithPipeline, ObjectDetector):  # type: ignore[override]
    codebase_task = "ObjectDetection"
    approximation = "the network's padding, size or post_processing"
    threshold = 0.3  # as mmdet draws them

    @cached_property
    def outputs(self) -> tuple[str, ...]:  # type: ignore[override]
        has_masks = len(self._file_outputs(self.examples()[2])) > 2
        return ("dets", "labels", "masks")[: 2 + has_masks]

    @property
    def output_axes(self) -> Mapping[str, Mapping[int, Any]]:  # type: ignore[override]
        count: dict[int, Any] = {1: Axis("count", min=0)}
        axes = {"dets": count, "labels": count, "masks": {**count, 2: "rows", 3: "columns"}}
        return {name: axes[name] for name in self.outputs}

    @property
    def mask_threshold(self) -> float:  # type: ignore[override]
        cfg = getattr(getattr(self.model, "roi_head", None), "test_cfg", None) or {}
        return float(cfg.get("mask_thr_binary", 0.5))

    @cached_property
    def class_count(self) -> int:
        """That of the last head, as a region proposal network has one class."""
        names = ("num_things_classes", "num_classes")
        for head in reversed(list(self.model.modules())):
            owners = {kind.__name__ for kind in type(head).__mro__}
            if owners & {"BBoxHead", "BaseDenseHead", "BaseMaskHead", "DETRHead"}:
                return int(next(getattr(head, name) for name in names if hasattr(head, name)))
        return int(self.model.bbox_head.num_classes)

    def decode(self, outputs: dict[str, Any], size: Tensor) -> Mapping[str, Tensor]:
        dets = outputs["dets"][0]
        found = {"boxes": dets[:, :4], "scores": dets[:, 4], "labels": outputs["labels"][0]}
        if "masks" in outputs:
            found["masks"] = outputs["masks"][0]
            if found["masks"].is_floating_point():  # each is the size of a region's features
                found["mask_boxes"] = found["boxes"]
        return found

    def detect(self, image: np.ndarray) -> Mapping[str, Tensor]:
        found = self._predict(image).pred_instances
        masks = {}
        if "masks" in found:  # RTMDet's can be a pixel short
            rows, columns = np.subtract(image.shape[:2], found.masks.shape[1:]).tolist()
            masks["masks"] = F.pad(found.masks.bool(), (0, columns, 0, rows))
        boxes = _clipped(found.bboxes, image)
        return {"boxes": boxes, "scores": found.scores, "labels": found.labels, **masks}

    def approximate(self, decoded: np.ndarray) -> Any:
        """`predict` is told the image's size without the padding, which a file can't know."""
        from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask

        dets, labels, *masks = (each[0] for each in self._file_outputs(decoded))
        size, (height, width) = decoded.shape[:2], self._resized_shape(decoded)
        boxes = dets[:, :4] / torch.tensor([width / size[1], height / size[0]] * 2)
        result = []
        for row in (dets[:, 4] > self.threshold).nonzero()[:, 0].tolist():
            box = _clipped(boxes[row], decoded).tolist()
            label = self.labels[int(labels[row])]
            each = {"label": label, "score": dets[row, 4].item(), "box": box}
            for mask in (every[row][None, None] for every in masks):
                if mask.is_floating_point():
                    pasted = _do_paste_mask(mask, boxes[row][None], *size, skip_empty=False)[0]
                    pasted *= (boxes[row, 2:] > boxes[row, :2]).all()  # an empty box has no mask
                else:
                    unpadded = mask[..., :height, :width].float()
                    pasted = F.interpolate(unpadded, size, mode="bilinear")[0]
                each["mask"] = (pasted[0] > self.mask_threshold).byte().tolist()
            result.append(each)
        return result

    def _file_outputs(self, image: np.ndarray) -> tuple[Tensor, ...]:
        from mmrewrite.libraries.openmmlab.outputs.detection import mmdet_detections

        with torch.no_grad():
            return tuple(mmdet_detections(self.model, self._inputs(image), self._options))


def _clipped(boxes: Tensor, image: np.ndarray) -> Tensor:
    """Some heads leave boxes that reach beyond the image. A task's end at its edge."""
    return boxes.clamp(min=0).minimum(torch.tensor(image.shape[1::-1] * 2))


_TASKS: Mapping[tuple[str, str], type[_Classifier | _Segmenter | _Detector]] = {
    ("mmpretrain", "BaseClassifier"): _Classifier,
    ("mmseg", "BaseSegmentor"): _Segmenter,
    ("mmdet", "BaseDetector"): _Detector,
}
