"""Ultralytics' non-maximum suppression, without a branch or a loop on the number of boxes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmrewrite.libraries.torchvision.detection.suppression import suppress
from mmrewrite.plugins import import_library, replaces, static, untraced

CLASS_SPACING = 7680  # pixels
_NO_TIME_LIMIT = 1e9  # seconds


def best_boxes(
    table: Tensor,
    class_count: int,
    least: float,
    iou: float,
    most: int,
    classes: Any = None,
    spacing: float = CLASS_SPACING,
    candidates: int = 30_000,
    each_class: bool = False,
) -> Tensor:
    """Return one image's detections, best first, as rows of corners, score, class and the rest.

    `table` has a column for each anchor: centre, size, a score for each class, and the rest. An
    anchor stands for its best class, or for `each_class`, that scores above `least`. Classes are
    moved `spacing` apart, so that one suppression serves them all.
    """
    by_class = table[4 : 4 + class_count]
    if each_class:
        anchors, labels = (least < by_class.T).nonzero().unbind(1)
    else:
        anchors = (by_class.amax(0) > least).nonzero()[:, 0]
        labels = by_class.index_select(1, anchors).argmax(0)
    if classes is not None:
        wanted = _among(labels, classes).nonzero()[:, 0]
        anchors, labels = anchors[wanted], labels[wanted]
    scores, order = by_class[labels, anchors].sort(descending=True, stable=True)
    scores, order = scores[:candidates], order[:candidates]
    anchors, labels = anchors[order], labels[order]
    centres, sizes = table[:4].index_select(1, anchors).T.chunk(2, 1)
    corners, column = (
        torch.cat([centres - sizes / 2, centres + sizes / 2], 1),
        labels[:, None].float(),
    )
    kept = suppress(corners + column * spacing, scores, None, iou, most)
    kept = kept if most else kept[:0]
    rest = table[4 + class_count :].index_select(1, anchors[kept]).T
    return torch.cat([corners[kept], scores[kept, None], column[kept], rest], 1)


def confident_rows(rows: Tensor, least: float, most: int, classes: Any = None) -> Tensor:
    """Filter the result of a head that needs no suppression. A row is corners, score and class."""
    passes = rows[:, 4] > least
    passes = passes if classes is None else passes & _among(rows[:, 5], classes)
    return rows[passes.nonzero()[:most, 0]]


def _among(labels: Tensor, classes: Any) -> Tensor:
    return (labels[:, None] == torch.as_tensor(classes, device=labels.device).flatten()).any(1)


@replaces("ultralytics.utils.nms.non_max_suppression", uses="xywh2xyxy argsort TorchNMS amax")
def yolo_nms_without_branches(
    origin: Any,
    prediction: Any,
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Any = None,
    agnostic: bool = False,
    multi_label: bool = False,
    max_det: int = 300,
    nc: int = 0,
    max_time_img: float = 0.05,
    max_nms: int = 30_000,
    max_wh: int = 7680,
    rotated: bool = False,
    end2end: bool = False,
    return_idxs: bool = False,
) -> Any:
    """The original also watches the clock, and a slow trace would lose the batch's later images."""
    with untraced():
        import_library("torchvision")  # or else the original loops over the boxes in Python
    batch = prediction[0] if isinstance(prediction, (list, tuple)) else prediction
    has_rows = end2end or (static(batch.shape[-1]) and batch.shape[-1] == 6)
    if rotated or return_idxs or has_rows:
        first = prediction, conf_thres, iou_thres, classes, agnostic, multi_label, max_det, nc
        return origin(*first, _NO_TIME_LIMIT, max_nms, max_wh, rotated, end2end, return_idxs)
    count, spacing = nc or batch.shape[1] - 4, 0 if agnostic else max_wh
    options = conf_thres, iou_thres, max_det, classes, spacing, max_nms, multi_label
    return [best_boxes(table, count, *options) for table in batch]
