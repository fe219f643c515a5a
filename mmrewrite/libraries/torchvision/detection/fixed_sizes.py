"""A single-stage detector's post-processing with no size that depends on the data.

A candidate below the threshold stays in its row, with a score of -1, and suppression is as many
steps as there may be detections: take the best box, and strike out those that it overlaps.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmrewrite import FUNCTION_REWRITERS, ConfigError
from mmrewrite.plugins import Checker, replaces

Detections = dict[str, Tensor]

_PACKAGE = "torchvision.models.detection"
_RETINANET, _FCOS, _SSD = (
    f"{_PACKAGE}.{name}.postprocess_detections"
    for name in ("retinanet.RetinaNet", "fcos.FCOS", "ssd.SSD")
)
_USES = "clip_boxes_to_image score_thresh topk_candidates batched_nms detections_per_img"
_STRUCK = -1.0


@dataclass(frozen=True)
class AsksForPadding(Checker):
    """Holds if the config sets `codebase_config.padded_detections`."""

    def check(self, env: Any) -> bool:
        codebase = env.cfg.get("codebase_config") if hasattr(env.cfg, "get") else None
        return bool(codebase and codebase.get("padded_detections"))


def _candidates(model: Any, outputs: Any, anchors: Any, image: int) -> Iterator[Sequence[Tensor]]:
    """Yield the best boxes, scores and labels of each level, or for SSD of all its classes."""
    coder = model.box_coder
    decode = getattr(coder, "decode_single", coder.decode)
    if torch.is_tensor(anchors):
        table = outputs["cls_logits"][image].softmax(-1)[:, 1:].T  # 0 is the background
        scores, chosen = table.topk(torch.sym_min(model.topk_candidates, table.shape[1]))
        labels = torch.arange(1, len(table) + 1, device=table.device)[:, None].expand_as(chosen)
        boxes = decode(outputs["bbox_regression"][image], anchors)
        yield boxes.index_select(0, chosen.flatten()), scores.flatten(), labels.flatten()
        return
    for level, priors in enumerate(anchors):
        table = outputs["cls_logits"][level][image].sigmoid()
        if "bbox_ctrness" in outputs:
            table = (table * outputs["bbox_ctrness"][level][image].sigmoid()).sqrt()
        scores = table.flatten()
        scores, chosen = scores.topk(torch.sym_min(model.topk_candidates, scores.shape[0]))
        rows, offsets = chosen // table.shape[1], outputs["bbox_regression"][level][image]
        boxes = decode(offsets.index_select(0, rows), priors.index_select(0, rows))
        yield boxes, scores, chosen - rows * table.shape[1]


def _best(boxes: Tensor, scores: Tensor, labels: Tensor, iou: float, most: int) -> Detections:
    """Return `most` rows: what NMS keeps within each label, best first, and then zeros."""
    areas = (boxes[:, 2:3] - boxes[:, :1]) * (boxes[:, 3:] - boxes[:, 1:2])
    table = torch.cat([boxes, areas, labels[:, None].to(boxes.dtype)], 1)
    starts, ends, areas, classes = table.split([2, 2, 1, 1], 1)
    numbers = torch.arange(table.shape[0], device=table.device)[:, None]
    scores, found, places = scores[:, None], [], []
    for _ in range(most):
        score, place = scores.max(0)
        start, end, area, label = table.index_select(0, place).split([2, 2, 1, 1], 1)
        width, height = (ends.minimum(end) - starts.maximum(start)).relu().split(1, 1)
        shared = width * height
        overlaps = (shared / (areas + area - shared) > iou) & (classes == label)
        scores = scores.masked_fill(overlaps | (numbers == place), _STRUCK)
        found.append(score)
        places.append(place)
    scores, kept = torch.cat(found), torch.cat(places)
    is_real = scores != _STRUCK
    return {
        "boxes": torch.where(is_real[:, None], boxes.index_select(0, kept), 0),
        "scores": torch.where(is_real, scores, 0),
        "labels": torch.where(is_real, labels.index_select(0, kept), 0),
        "count": is_real.sum(),
    }


def _padded(model: Any, outputs: Any, anchors: Any, shapes: Any) -> Iterator[Detections]:
    from torchvision.ops import clip_boxes_to_image

    for image, shape in enumerate(shapes):
        levels = _candidates(model, outputs, anchors[image], image)
        boxes, scores, labels = map(torch.cat, zip(*levels, strict=True))
        scores = torch.where(scores > model.score_thresh, scores, _STRUCK)
        boxes = clip_boxes_to_image(boxes, shape)
        yield _best(boxes, scores, labels, model.nms_thresh, model.detections_per_img)


def _cut(found: Detections) -> Detections:
    count = found.pop("count").item()
    torch._check(count >= 0)
    torch._check(count <= len(found["scores"]))
    return {name: rows[:count] for name, rows in found.items()}  # type: ignore[misc]


@replaces(_RETINANET, uses=_USES, backend="executorch")
@replaces(_FCOS, uses=_USES, backend="executorch")
def levels_without_nms(
    origin: Any, self: Any, head_outputs: Any, anchors: Any, image_shapes: Any
) -> list[Detections]:
    """The runtime has no NMS. Only the last step, which drops the padding, varies in size."""
    return list(map(_cut, _padded(self, head_outputs, anchors, image_shapes)))


@replaces(_SSD, uses=_USES, backend="executorch")
def ssd_without_nms(
    origin: Any, self: Any, head_outputs: Any, image_anchors: Any, image_shapes: Any
) -> list[Detections]:
    """As `levels_without_nms`."""
    return list(map(_cut, _padded(self, head_outputs, image_anchors, image_shapes)))


def _padding(target: str) -> Any:
    options: dict[str, Any] = {"changes_results": True, "extra_checkers": AsksForPadding()}
    return FUNCTION_REWRITERS.register_rewriter(target, **options)


@_padding(_RETINANET)
@_padding(_FCOS)
@_padding(_SSD)
def padded_detections(rewriter: Any, model: Any, *args: Any) -> list[Detections]:
    """Give `detections_per_img` rows and a `count`. The check's reference pads the original's."""
    if torch.compiler.is_exporting():
        return list(_padded(model, *args))

    def padded(rows: Tensor) -> Tensor:
        return torch.cat(
            [rows, rows.new_zeros(model.detections_per_img - len(rows), *rows.shape[1:])]
        )

    return [
        {name: padded(rows) for name, rows in found.items()}
        | {"count": found["labels"].new_tensor(len(found["labels"]))}
        for found in rewriter.origin_func(model, *args)
    ]


@_padding(f"{_PACKAGE}.roi_heads.RoIHeads.postprocess_detections")
def no_padding_in_two_stages(rewriter: Any, *args: Any) -> None:
    """Its proposals vary in number too."""
    raise ConfigError(
        "codebase_config.padded_detections is for RetinaNet, FCOS and SSD, and this detector has "
        "two stages. Leave it out, and use a backend that builds from ONNX."
    )
