"""mmcv's `nms` and `batched_nms` as one NonMaxSuppression node, for any number of boxes."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmrewrite.libraries.openmmlab.operators import rotated_nms, soft_nms
from mmrewrite.libraries.torchvision.detection.suppression import (
    largest,
    nms_has_another_rule,
    suppress,
)
from mmrewrite.plugins import replaces, static


def as_float32(threshold: float) -> float:
    """mmcv's kernels take a C float, where torchvision's take a double."""
    return float(np.float32(threshold))


def widened(boxes: Tensor, offset: int) -> Tensor:
    """With an offset of 1, a box includes the pixels of its far corner."""
    return torch.cat([boxes[:, :2], boxes[:, 2:] + offset], 1) if offset else boxes


def _survivors(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    iou_threshold: float,
    offset: int = 0,
    score_threshold: float = 0,
    max_num: int = -1,
) -> Tensor:
    if score_threshold > 0:
        passing = (scores > score_threshold).nonzero()[:, 0]
        chosen = boxes[passing], scores[passing], None if groups is None else groups[passing]
        return passing[_survivors(*chosen, iou_threshold, offset, 0, max_num)]
    return suppress(widened(boxes, offset), scores, groups, as_float32(iou_threshold), max_num)


@replaces("mmcv.ops.nms.NMSop.forward", uses="ext_module nms")
def mmcv_nms(
    origin: Any,
    ctx: Any,
    bboxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    offset: int,
    score_threshold: float,
    max_num: int,
) -> Tensor:
    return _survivors(bboxes, scores, None, iou_threshold, offset, score_threshold, max_num)


@replaces("mmcv.ops.nms.batched_nms", uses="class_agnostic split_thr max_num unique")
def mmcv_batched_nms(
    origin: Any,
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    nms_cfg: dict[str, Any] | None,
    class_agnostic: bool = False,
) -> Any:
    """mmcv shifts each class aside, and from `split_thr` boxes on it also loops over the classes.

    That loop is a grouping, and its absence a single group, so the count chooses without a branch.
    """
    if nms_cfg is None:
        scores, kept = scores.sort(descending=True, stable=True)
        return torch.cat([boxes[kept], scores[:, None]], -1), kept
    options = {"iou_threshold" if key == "iou_thr" else key: v for key, v in nms_cfg.items()}
    class_agnostic = options.pop("class_agnostic", class_agnostic)
    kind, split = options.pop("type", "nms"), options.pop("split_thr", 10_000)
    library = inspect.unwrap(origin).__globals__
    function = library.get(kind) if isinstance(kind, str) else kind
    apart = boxes if class_agnostic else _shifted(boxes, idxs)
    count = boxes.shape[0]
    many = torch.scalar_tensor(count, dtype=torch.int64, device=boxes.device) >= split
    groups = None if static(count) and count < split else torch.where(many, idxs.long(), 0)
    most = options.pop("max_num", -1)

    if function is library["nms"] and nms_has_another_rule():
        kept = function(apart, scores, **options, max_num=most)[1]
    elif function is library["nms"]:
        if groups is not None and not class_agnostic:
            # Classes without a negative coordinate can't meet, and either way gives the same.
            # One group is then the faster if it may stop early, and otherwise the slower.
            groups = torch.where(largest(-boxes) <= 0, idxs.long() * (most <= 0), groups)
        kept = _survivors(apart, scores, groups, **options, max_num=most)
    elif function is library["nms_rotated"]:
        kept = rotated_nms.in_groups(apart, scores, groups, **options, most=most)
    elif function is library["soft_nms"]:
        decayed, kept = soft_nms.in_groups(apart, scores, groups, many, **options, most=most)
        return torch.cat([boxes[kept], decayed[:, None]], -1), kept
    else:
        return NotImplemented
    return torch.cat([boxes[kept], scores[kept][:, None]], -1), kept


def _shifted(boxes: Tensor, classes: Tensor) -> Tensor:
    """Move each class along the diagonal, by mmcv's very distance, so as to round as it does."""
    if boxes.shape[-1] != 5:
        return boxes + (classes.to(boxes.dtype) * (largest(boxes) + 1))[:, None]
    reach = largest(boxes[:, :2]) + largest(boxes[:, 2:4])
    shift = (classes.to(boxes.dtype) * (reach + 1))[:, None]
    return torch.cat([boxes[:, :2] + shift, boxes[:, 2:]], 1)
