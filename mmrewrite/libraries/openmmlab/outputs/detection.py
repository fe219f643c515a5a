"""`ObjectDetection`: `dets`, `labels` and `masks`, from the detector's own `predict`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only

from mmrewrite.libraries.openmmlab.mmdet.settings import Settings
from mmrewrite.libraries.openmmlab.outputs.contract import outputs_of
from mmrewrite.libraries.openmmlab.outputs.stopping import overridden
from mmrewrite.plugins import static


@outputs_of("ObjectDetection", "mmdet.models.detectors.base.BaseDetector")
def mmdet_detections(model: Any, images: Tensor, config: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """Each image's detections, best first, and padded with zeros and the label -1."""
    settings = Settings(model, config.get("post_processing") or {})
    with ExitStack() as undo:
        for attribute in settings.attributes():
            undo.enter_context(overridden(*attribute))
        if static(images.shape[0]):
            samples = [_sample(images) for _ in range(images.shape[0])]
            results = model.predict(images, samples, rescale=False)
            return _padded(zip(*(_fields(each, settings) for each in results), strict=True))
        return _one_by_one(model, images, settings)


def _one_by_one(model: Any, images: Tensor, settings: Settings) -> tuple[Tensor, ...]:
    """`predict` wants a data sample for each image, so a dynamic batch becomes a loop.

    The backbone and the neck still run once, on the whole batch.
    """
    features, found = model.extract_feat(images), []
    for index in range(images.shape[0]):
        found.append(_fields(_predict_one(model, images, features, index), settings))
    return _padded(zip(*found))  # noqa: B905


def _padded(columns: Iterable[Any]) -> tuple[Tensor, ...]:
    fills = (0, -1, 0)
    return tuple(pad_sequence(column, True, fills[n]) for n, column in enumerate(columns))


def _predict_one(model: Any, images: Tensor, features: Any, index: Any) -> Any:
    image, own = tree_map_only(Tensor, lambda batch: batch[index][None], (images, features))
    with overridden(model, "extract_feat", lambda batch_inputs: own):
        return model.predict(image, [_sample(images)], rescale=False)[0]


def _sample(images: Tensor) -> Any:
    """The data sample of an image that fills the input, and has not been resized or cropped."""
    from mmdet.structures import DetDataSample

    sizes = dict.fromkeys(
        ("img_shape", "ori_shape", "pad_shape", "batch_input_shape"), tuple(images.shape[-2:])
    )
    return DetDataSample(metainfo={**sizes, "scale_factor": (1.0, 1.0), "border": (0, 0, 0, 0)})


def _fields(sample: Any, settings: Settings) -> tuple[Tensor, ...]:
    found = sample.pred_instances
    fields = [torch.cat([found.bboxes, found.scores[:, None]], 1), found.labels.long()]
    if hasattr(found, "masks"):
        fields.append(settings.shaped(found.masks))
    kept = settings.choose(found.scores, found.labels)
    return tuple(field[kept] for field in fields)
