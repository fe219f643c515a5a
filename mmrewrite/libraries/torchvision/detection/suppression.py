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
    g: Builder,
    boxes: Value,
    scores: Value,
    iou: float,
    floor: Value | None = None,
    most: int = _ALL,
) -> Value:
    """Suppress within each row of `scores`, among the boxes that score above `floor` there.

    A box with its corners the wrong way round overlaps nothing, whereas ONNX would flip it.
    """
    limits = constant([most]), constant([_threshold(iou, boxes.dtype)], torch.float32), floor
    boxes = boxes.to(torch.float32)
    first = boxes.slice(1, 0, 2)
    boxes = cat([first, maximum(first, boxes.slice(1, 2))], 1)
    inputs = boxes.unsqueeze(0), scores.unsqueeze(0)
    kept: Value = g.op("NonMaxSuppression", *inputs, *limits, dtype=torch.int64, ndim=2)
    return kept.take(1, 2)


def _ranks(scores: Value) -> Value:
    """For each place, a positive float32 that is less than the one before."""
    count = scores.size(0)
    return (count - arange(count)).to(torch.float32)


@OPERATOR_REWRITERS.register_translation("torchvision::nms", ir="onnx")
def nms_as_torchvision(g: Builder, boxes: Value, scores: Value, iou: float) -> Value:
    return _in_one_class(g, boxes, scores, iou, _ALL)


def _in_one_class(g: Builder, boxes: Value, scores: Value, iou: float, most: int) -> Value:
    if scores.dtype is torch.float64:
        order, ranks = sort(scores, 0, descending=True)[1], _ranks(scores)
        kept = _survivors(g, boxes.take(0, order), ranks.unsqueeze(0), iou, most=most)
        return order.take(0, kept)
    scores = scores.to(torch.float32)
    return _survivors(
        g, boxes, where(scores.isnan(), torch.inf, scores).unsqueeze(0), iou, most=most
    )


def _nms_in_groups(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    groups: torch.Tensor | None,
    iou: float,
    most: int = _ALL,
) -> torch.Tensor:
    """Lay the groups side by side, in float64, where the shift loses nothing of a float32 box."""
    if groups is not None:
        wide, scores = boxes.double(), scores.double()
        reach = torch.cat([wide.flatten().abs(), wide.new_ones(1)]).max()
        boxes = wide + (groups.double() * (2 * reach + 1))[:, None]
    kept = torch.ops.torchvision.nms(boxes, scores, iou)
    return kept if most == _ALL else kept[:most]


_GROUPED_NMS = torch.library.custom_op("mmrewrite::grouped_nms", _nms_in_groups, mutates_args=())


@_GROUPED_NMS.register_fake
def kept_shape(boxes: torch.Tensor, *_: Any) -> torch.Tensor:
    """The fake kernel of a suppression: as many indices as the data decides."""
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@OPERATOR_REWRITERS.register_translation("mmrewrite::grouped_nms", ir="onnx")
def nms_by_class(
    g: Builder, boxes: Value, scores: Value, groups: Value | None, iou: float, most: int = _ALL
) -> Value:
    """Each group is one of ONNX's classes, in which the boxes of the others score 0.

    Boxes that have groups come best first, so that their places can stand for their scores.
    """
    if groups is None:
        return _in_one_class(g, boxes, scores, iou, most)
    labels = groups.take(0, groups.nonzero().squeeze(0))  # often none, which saves the sorting
    labels = sort(labels.pad(0, 0, 1), 0)[0]  # class 0 is there even if there is no box
    is_new = (labels.slice(0, 1) != labels.slice(0, 0, -1)).long().pad(0, 1, 0, 1)
    classes = labels.take(0, is_new.nonzero().squeeze(0))
    table = where(classes.unsqueeze(1) == groups, _ranks(scores), 0)
    kept = _survivors(g, boxes, table, iou, constant([0.5], torch.float32), most)
    kept = sort(kept, 0)[0]
    return kept if most == _ALL else kept.slice(0, 0, most)


def suppress(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    groups: torch.Tensor | None,
    iou: float,
    most: int = 0,
) -> torch.Tensor:
    """Return the indices that NMS keeps within each group, best first, for a capture rule.

    A positive `most` limits their number, and ONNX's operator then stops early.
    """
    # Any format but ONNX would keep our operator, and then not run without mmrewrite.
    is_ours = torch.onnx.is_in_onnx_export() and not nms_has_another_rule()
    function, most = _GROUPED_NMS if is_ours else _nms_in_groups, most if most > 0 else _ALL
    if groups is None or not is_ours:
        return function(boxes, scores, groups, iou, most)
    scores, order = scores.sort(descending=True, stable=True)
    return order[function(boxes[order], scores, groups[order], iou, most)]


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
    shift = (idxs.to(boxes.dtype) * (largest(boxes) + 1))[:, None]
    if nms_has_another_rule():
        return origin.__globals__["nms"](boxes + shift, scores, iou_threshold)
    count = torch.scalar_tensor(boxes.shape[0], dtype=torch.int64, device=boxes.device)
    many = count > (1000 if boxes.device.type == "cpu" else 25_000)
    boxes, groups = boxes + torch.where(many, 0, shift), torch.where(many, idxs, 0)
    return suppress(boxes, scores, groups, iou_threshold)


def largest(x: torch.Tensor) -> torch.Tensor:
    """`x.max()`, which is -inf if there are no boxes."""
    return torch.cat([x.flatten(), x.new_full((1,), -torch.inf)]).max()


def nms_has_another_rule() -> bool:
    """A user's or plugin's rule for plain suppression should serve the batched form too."""
    return any("nms" in name.replace("::", ".").split(".") for name in overridden_targets())
