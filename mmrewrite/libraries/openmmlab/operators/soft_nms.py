"""Soft-NMS: take the best box, lower the scores of those that overlap it, and repeat.

mmcv's kernel swaps boxes within one array, and the order that this leaves decides between equal
scores. Both forms here keep that order.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmrewrite import OPERATOR_REWRITERS, ExportError
from mmrewrite.plugins import replaces
from mmrewrite.rewriters.onnx_builder import (
    Builder,
    Value,
    arange,
    cat,
    constant,
    loop,
    maximum,
    minimum,
    where,
)

_GAUSSIAN = 2  # naive is 0 and linear is 1, so that an overlap weighs `(1 - overlap) * method`


def decay(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> tuple[Tensor, Tensor]:
    """Return the final scores and the indices of the boxes that stay, in the order of choice."""
    areas = (boxes[:, 2:] - boxes[:, :2] + offset).prod(1)
    scores, left = scores.clone(), torch.arange(len(scores), device=scores.device)
    kept = [left[:0]]
    while len(left):
        place = _comparable(scores[left]).argmax()
        best = left[place].clone()
        left[place] = left[0].clone()
        kept.append(best[None])
        left = left[1:]
        near = torch.maximum(boxes[left, :2], boxes[best, :2])
        far = torch.minimum(boxes[left, 2:], boxes[best, 2:])
        shared = (far - near + offset).clamp(min=0).prod(1)
        overlap = shared / (areas[best] + areas[left] - shared)
        if method == _GAUSSIAN:
            scores[left] *= (-(overlap * overlap) / sigma).exp()
        else:
            scores[left] *= torch.where(overlap >= iou_threshold, (1 - overlap) * method, 1)
        stays = ~(scores[left] < min_score)
        count = int(stays.sum())
        left, tail = left[:count], left[count:][stays[count:]]
        left[~stays[:count]] = tail.flip(0)  # the last box fills each gap
    return scores[torch.cat(kept)], torch.cat(kept)


def _comparable(scores: Tensor) -> Tensor:
    """The kernel starts from the first score, and no comparison with NaN holds."""
    key = torch.where(scores.isnan(), -torch.inf, scores)
    key[0] = torch.inf if scores[0].isnan() else key[0]
    return key


@torch.library.custom_op("mmrewrite::soft_nms", mutates_args=())
def _soft_nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> tuple[Tensor, Tensor]:
    """`decay` within each group, with the groups one after another in rising order."""
    groups = torch.zeros_like(scores) if groups is None else groups
    found = [(scores[:0], scores[:0].long())]
    for group in groups.unique():
        members = (groups == group).nonzero()[:, 0]
        options = iou_threshold, sigma, min_score, method, offset
        decayed, kept = decay(boxes[members], scores[members], *options)
        found.append((decayed, members[kept]))
    return torch.cat([each[0] for each in found]), torch.cat([each[1] for each in found])


@_soft_nms.register_fake
def _kept_shapes(boxes: Tensor, scores: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    count = torch.library.get_ctx().new_dynamic_size()
    return scores.new_empty(count), scores.new_empty(count, dtype=torch.int64)


@OPERATOR_REWRITERS.register_translation("mmrewrite::soft_nms", ir="onnx")
def soft_nms_as_loop(
    g: Builder,
    boxes: Value,
    scores: Value,
    groups: Value | None,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> tuple[Value, Value]:
    """Each step keeps one box. `left` are the current group's others, and `waiting` the rest."""
    near, far = boxes.slice(1, 0, 2), boxes.slice(1, 2)
    areas = (far - near + offset).prod(1)

    def weights(best: Value, left: Value) -> Value:
        ends = minimum(far.take(0, left), far.take(0, best))
        sides = maximum(ends - maximum(near.take(0, left), near.take(0, best)) + offset, 0)
        shared = sides.take(1, 0) * sides.take(1, 1)
        overlap = shared / (areas.take(0, best) + areas.take(0, left) - shared)
        if method == _GAUSSIAN:
            return (-(overlap * overlap) / sigma).exp()
        return where(overlap >= iou_threshold, (1 - overlap) * method, 1)

    def step(_: Value, left: Value, current: Value, *waiting: Value) -> list[Value]:
        if groups is not None:
            left, current, waiting = _next_group(groups, scores, left, current, *waiting)
        is_first = arange(left.size(0)) == 0
        key = where(current.isnan(), where(is_first, torch.inf, -torch.inf).to(g.dtype), current)
        place = key.argmax(0)
        best, score = left.take(0, place), current.take(0, place)
        rest = arange(left.size(0)).slice(0, 1)
        rest = where(rest == place, 0, rest)
        left = left.take(0, rest)
        current = current.take(0, rest) * weights(best, left)
        order = _gaps_filled(~(current < min_score))
        return [left.take(0, order), current.take(0, order), *waiting, score, best]

    def is_done(left: Value, current: Value, *waiting: Value) -> Value:
        return constant(sum(each.size(0) for each in (left, *waiting))) == 0

    everyone = arange(scores.size(0))
    state = [everyone, scores]
    if groups is not None:
        state = [everyone.slice(0, 0, 0), scores.slice(0, 0, 0), everyone]
    *_, decayed, kept = loop(scores.size(0), step, *state, until=is_done)
    return decayed, kept


def _next_group(
    groups: Value, scores: Value, left: Value, current: Value, waiting: Value
) -> tuple[Value, Value, tuple[Value]]:
    """If no box of the current group is left, admit those of the lowest group that waits."""
    labels = groups.take(0, waiting)
    lowest = labels.pad(0, 0, 1, 2**31 - 1).amin(0)
    is_next = (labels == lowest) & (left.size(0) == 0)
    admitted, waiting = (waiting.take(0, mask.nonzero().squeeze(0)) for mask in (is_next, ~is_next))
    return cat([left, admitted]), cat([current, scores.take(0, admitted)]), (waiting,)


def _gaps_filled(stays: Value) -> Value:
    """The places of the boxes that stay, when the last box moves into each gap."""
    places = stays.nonzero().squeeze(0)
    count = places.size(0)
    is_gap = ~stays.slice(0, 0, count)
    from_end = places.take(0, count - maximum(is_gap.long().cumsum(0), 1))
    return where(is_gap, from_end, arange(count))


@replaces("mmcv.ops.nms.SoftNMSop.forward", uses="ext_module softnms")
def mmcv_soft_nms(
    origin: Any,
    ctx: Any,
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Any:
    decayed, kept = _captured(boxes, scores, None, iou_threshold, sigma, min_score, method, offset)
    return torch.cat([boxes[kept], decayed[:, None]], 1), kept


def in_groups(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    are_merged: Tensor,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = "linear",
    offset: int = 0,
    most: int = -1,
) -> tuple[Tensor, Tensor]:
    """Soft-NMS for `batched_nms`, which sorts by score and index if its groups `are_merged`."""
    number = ("naive", "linear", "gaussian").index(method)
    decayed, kept = _captured(
        boxes, scores, groups, iou_threshold, sigma, min_score, number, offset
    )
    if groups is not None:
        by_index = kept.argsort()
        merged = by_index[decayed[by_index].argsort(descending=True, stable=True)]
        order = torch.where(are_merged, merged, torch.arange(kept.shape[0], device=kept.device))
        decayed, kept = decayed[order], kept[order]
    return (decayed[:most], kept[:most]) if most > 0 else (decayed, kept)


def _captured(*args: Any) -> Any:
    if not torch.onnx.is_in_onnx_export():  # another format would keep our operator
        raise ExportError(
            "Soft-NMS can be exported only as ONNX.\nUse a backend such as onnxruntime."
        )
    return _soft_nms(*args)
