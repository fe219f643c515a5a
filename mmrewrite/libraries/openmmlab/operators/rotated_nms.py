"""Non-maximum suppression of boxes (x, y, width, height, clockwise angle in radians)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmrewrite import OPERATOR_REWRITERS, ExportError
from mmrewrite.libraries.torchvision.detection.suppression import kept_shape
from mmrewrite.plugins import replaces
from mmrewrite.rewriters.onnx_builder import (
    Builder,
    Value,
    arange,
    constant,
    loop,
    maximum,
    minimum,
    where,
)

_NO_AREA = 1e-14  # such a box overlaps nothing


def survivors(boxes: Tensor, groups: Tensor | None, iou_threshold: float, most: int = -1) -> Tensor:
    """Return which of the boxes, given best first, stay. An overlap at the threshold suppresses."""
    wide = boxes.cpu().double()
    left = torch.arange(len(boxes), device="cpu")
    kept = [left[:0]]
    while len(left) and not 0 < most < len(kept):
        best, left = left[:1], left[1:]
        goes = _eager_overlap(wide[best], wide[left]) >= iou_threshold
        left = left[~(goes if groups is None else goes & (groups[left] == groups[best]).cpu())]
        kept.append(best)
    return torch.cat(kept).to(boxes.device)


def _eager_overlap(first: Tensor, others: Tensor) -> Tensor:
    """torchvision's kernel turns the other way, in degrees, and has tolerances in pixels."""
    boxes = torch.cat([first, others])
    has_area = boxes[:, 2] * boxes[:, 3] >= _NO_AREA
    lengths = torch.cat([boxes[:, :2] - first[:, :2], boxes[:, 2:4]], 1)
    boxes = torch.cat([lengths * (1000 / first[:, 2:4].abs().max()), -boxes[:, 4:].rad2deg()], 1)
    overlap = torch.ops.torchvision.box_iou_rotated(boxes[:1], boxes[1:])[0]
    return torch.where(has_area[:1] & has_area[1:], overlap, 0)


_ROTATED_NMS = torch.library.custom_op("mmrewrite::rotated_nms", survivors, mutates_args=())
_ROTATED_NMS.register_fake(kept_shape)


@OPERATOR_REWRITERS.register_translation("mmrewrite::rotated_nms", ir="onnx")
def rotated_nms_as_loop(
    g: Builder,
    boxes: Value,
    groups: Value | None,
    iou_threshold: float,
    most: int = -1,
) -> Value:
    """Each step keeps the best box that is left, and drops those that overlap it."""
    columns = [boxes.take(1, [column]) for column in range(5)]

    def step(_: Value, left: Value) -> list[Value]:
        best, left = left.take(0, 0), left.slice(0, 1)
        first, others = ([column.take(0, index) for column in columns] for index in (best, left))
        goes = _overlap(first, others).squeeze(1) >= iou_threshold
        if groups is not None:
            goes &= groups.take(0, left) == groups.take(0, best)
        return [left.take(0, (~goes).nonzero().squeeze(0)), best]

    steps = minimum(boxes.size(0), most) if most > 0 else boxes.size(0)
    return loop(steps, step, arange(boxes.size(0)), until=lambda left: left.size(0) == 0)[1]


def _overlap(first: list[Value], others: list[Value]) -> Value:
    """The IoU of one box with many, each given as five columns.

    In the frame of the first box, clamping another's outline to it gives their intersection's
    outline. By Green's theorem its area is the sum, over four edges, of ∫ clamp(x) d clamp(y).
    """
    (x0, y0, w0, h0, angle0), (x, y, w, h, angle) = first, others
    centre_x, centre_y = _turned(x - x0, y - y0, -angle0)
    corners = (constant(signs, x.dtype) * 0.5 for signs in ([1, -1, -1, 1, 1], [1, 1, -1, -1, 1]))
    xs, ys = _turned(w * next(corners), h * next(corners), angle - angle0)
    (start_x, end_x), (start_y, end_y) = (
        (path.slice(1, 0, 4), path.slice(1, 1)) for path in (xs + centre_x, ys + centre_y)
    )
    low, high = (_clamp(each, h0.abs() * 0.5) for each in (start_y, end_y))
    rise = where(end_y == start_y, 1, end_y - start_y)
    shares = (minimum(maximum((each - start_y) / rise, 0), 1) for each in (low, high))
    enters, leaves = (start_x + share * (end_x - start_x) for share in shares)
    shared = ((high - low) * _mean_clamped(enters, leaves, w0.abs() * 0.5)).sum(1, True).abs()
    has_area = (w0 * h0 >= _NO_AREA) & (w * h >= _NO_AREA)
    return where(has_area, shared / (w0 * h0 + w * h - shared), 0)


def _turned(x: Value, y: Value, angle: Value) -> tuple[Value, Value]:
    cos, sin = angle.cos(), angle.sin()
    return x * cos - y * sin, x * sin + y * cos


def _clamp(x: Value, reach: Value) -> Value:
    return minimum(maximum(x, -reach), reach)  # type: ignore[no-any-return]


def _mean_clamped(a: Value, b: Value, reach: Value) -> Value:
    """The mean of clamp(x) from a to b, weighing the stretches below, within and above reach."""
    low, high = minimum(a, b), maximum(a, b)
    below, above = maximum(minimum(high, -reach) - low, 0), maximum(high - maximum(low, reach), 0)
    start, end = _clamp(low, reach), _clamp(high, reach)
    length = below + (end - start) + above
    total = (above - below) * reach + (end - start) * (start + end) * 0.5
    return where(length > 0, total / length, start)


def in_groups(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    iou_threshold: float,
    clockwise: bool = True,
    most: int = -1,
) -> Tensor:
    """`survivors`, while a model is captured."""
    if not torch.onnx.is_in_onnx_export():  # another format would keep our operator
        raise ExportError(
            "Rotated NMS can be exported only as ONNX.\nUse a backend such as onnxruntime."
        )
    boxes = boxes if clockwise else torch.cat([boxes[:, :4], -boxes[:, 4:]], 1)
    order = scores.argsort(descending=True, stable=True)
    groups = None if groups is None else groups[order]
    return order[_ROTATED_NMS(boxes[order], groups, float(iou_threshold), most)]


@replaces("mmcv.ops.nms.nms_rotated", uses="ext_module nms_rotated")
def mmcv_nms_rotated(
    origin: Any,
    dets: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    clockwise: bool = True,
) -> tuple[Tensor, Tensor]:
    """mmcv's CPU kernel takes no notice of `labels`."""
    kept = in_groups(dets, scores, None, iou_threshold, clockwise)
    return torch.cat([dets[kept], scores[kept][:, None]], 1), kept
