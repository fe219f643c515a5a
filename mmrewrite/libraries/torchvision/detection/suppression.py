"""Non-maximum suppression that keeps the very boxes that torchvision keeps, in its order."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from mmrewrite import OPERATOR_REWRITERS
from mmrewrite.plugins import overridden_targets, replaces
from mmrewrite.rewriters.onnx_builder import (
    Builder,
    Value,
    arange,
    cat,
    constant,
    maximum,
    sort,
    where,
)

_ALL = 2**31 - 1


def _threshold(iou: float, dtype: torch.dtype) -> float:
    """torchvision compares the overlap with a float64, so for float32 round the threshold down."""
    if iou < 0:
        raise NotImplementedError(f"ONNX has no suppression at a negative iou_threshold ({iou}).")
    near = np.float32(min(iou, 1))
    too_high = float(near) > iou and dtype is not torch.float64
    return float(np.nextafter(near, np.float32(0)) if too_high else near)


def _survivors(
    g: Builder, boxes: Value, scores: Value, iou: float, floor: Value | None = None
) -> Value:
    """Suppress within each row of `scores`, among the boxes that score above `floor` there.

    A box with its corners the wrong way round overlaps nothing, whereas ONNX would flip it.
    """
    limits = constant([_ALL]), constant([_threshold(iou, boxes.dtype)], torch.float32), floor
    boxes = boxes.to(torch.float32)
    first = boxes.slice(1, 0, 2)
    boxes = cat([first, maximum(first, boxes.slice(1, 2))], 1)
    inputs = boxes.unsqueeze(0), scores.unsqueeze(0)
    kept: Value = g.op("NonMaxSuppression", *inputs, *limits, dtype=torch.int64, ndim=2)
    return kept.take(1, 2)


def _by_score(scores: Value) -> tuple[Value, Value]:
    """The order of falling scores, and for each place in it a positive float32 that falls too."""
    count = scores.size(0)
    return sort(scores, 0, descending=True)[1], (count - arange(count)).to(torch.float32)


@OPERATOR_REWRITERS.register_translation("torchvision::nms", ir="onnx")
def nms_as_torchvision(g: Builder, boxes: Value, scores: Value, iou: float) -> Value:
    if scores.dtype is torch.float64:
        order, ranks = _by_score(scores)
        return order.take(0, _survivors(g, boxes.take(0, order), ranks.unsqueeze(0), iou))
    scores = scores.to(torch.float32)
    return _survivors(g, boxes, where(scores.isnan(), torch.inf, scores).unsqueeze(0), iou)


def _nms_in_groups(
    boxes: torch.Tensor, scores: torch.Tensor, groups: torch.Tensor, iou: float
) -> torch.Tensor:
    """Lay the groups side by side, in float64, where the shift loses nothing of a float32 box."""
    wide = boxes.double()
    reach = torch.cat([wide.flatten().abs(), wide.new_ones(1)]).max()
    apart = wide + (groups.double() * (2 * reach + 1))[:, None]
    return torch.ops.torchvision.nms(apart, scores.double(), iou)


_GROUPED_NMS = torch.library.custom_op("mmrewrite::grouped_nms", _nms_in_groups, mutates_args=())


@_GROUPED_NMS.register_fake
def _kept_shape(boxes: torch.Tensor, *_: Any) -> torch.Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@OPERATOR_REWRITERS.register_translation("mmrewrite::grouped_nms", ir="onnx")
def nms_by_class(g: Builder, boxes: Value, scores: Value, groups: Value, iou: float) -> Value:
    """Each group is one of ONNX's classes, in which the boxes of the others score 0."""
    order, ranks = _by_score(scores)
    labels = groups.pad(0, 0, 1)  # so that there is a class even if there is no box
    labels = sort(labels, 0)[0]
    is_new = (labels.slice(0, 1) != labels.slice(0, 0, -1)).long().pad(0, 1, 0, 1)
    classes = labels.take(0, is_new.nonzero().squeeze(0))
    table = where(classes.unsqueeze(1) == groups.take(0, order), ranks, 0)
    kept = _survivors(g, boxes.take(0, order), table, iou, constant([0.5], torch.float32))
    return order.take(0, sort(kept, 0)[0])


@replaces(
    "torchvision.ops.boxes.batched_nms",
    uses="numel _batched_nms_vanilla _batched_nms_coordinate_trick",
)
def batched_nms_any_count(
    origin: Any, boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float
) -> torch.Tensor:
    """torchvision shifts each class aside if there are few boxes, and loops over them if many.

    The two round differently, and so keep other boxes. Both are a shift and a grouping, of which
    one is zero, so the count of boxes chooses without a branch.
    """
    largest = torch.cat([boxes.flatten(), boxes.new_full((1,), -torch.inf)]).max()
    shift = (idxs.to(boxes.dtype) * (largest + 1))[:, None]
    if _nms_has_another_rule():
        return origin.__globals__["nms"](boxes + shift, scores, iou_threshold)
    count = torch.scalar_tensor(boxes.shape[0], dtype=torch.int64, device=boxes.device)
    many = count > (1000 if boxes.device.type == "cpu" else 25_000)
    boxes, groups = boxes + torch.where(many, 0, shift), torch.where(many, idxs, 0)
    # Any format but ONNX would keep our operator, and then not run without mmrewrite.
    suppress = _GROUPED_NMS if torch.onnx.is_in_onnx_export() else _nms_in_groups
    return suppress(boxes, scores, groups, iou_threshold)


def _nms_has_another_rule() -> bool:
    """A user's or plugin's rule for plain suppression should serve the batched form too."""
    return any("nms" in name.replace("::", ".").split(".") for name in overridden_targets())
