"""SSD's best candidates of every class, in one pass over a table of classes by anchors."""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite.plugins import replaces


def _candidates(scores: torch.Tensor, threshold: float, most: int) -> tuple[torch.Tensor, ...]:
    """The scores, anchors and rows of each row's `most` best above `threshold`, row by row."""
    passing = torch.where(scores > threshold, scores, float("-inf"))
    count: Any = torch.sym_min(most, scores.shape[1])
    best, anchors = (found.flatten() for found in passing.topk(count))
    kept = (best > threshold).nonzero()[:, 0]
    return best[kept], anchors[kept], kept // count


@replaces(
    "torchvision.models.detection.ssd.SSD.postprocess_detections",
    uses="softmax decode_single clip_boxes_to_image score_thresh topk_candidates batched_nms",
)
def ssd_classes_at_once(
    origin: Any, self: Any, head_outputs: Any, image_anchors: Any, image_shapes: Any
) -> list[dict[str, torch.Tensor]]:
    """The best k above a threshold are those of the best k that are above it.

    The original's loop would put a copy of its body in the file for each class, 90 for COCO.
    """
    from torchvision.ops import batched_nms, clip_boxes_to_image

    found = []
    for image, (anchors, shape) in enumerate(zip(image_anchors, image_shapes, strict=True)):
        objects = head_outputs["cls_logits"][image].softmax(-1)[:, 1:].T  # 0 is the background
        scores, chosen, rows = _candidates(objects, self.score_thresh, self.topk_candidates)
        decoded = self.box_coder.decode_single(head_outputs["bbox_regression"][image], anchors)
        boxes, labels = clip_boxes_to_image(decoded, shape)[chosen], rows + 1
        kept = batched_nms(boxes, scores, labels, self.nms_thresh)[: self.detections_per_img]
        found.append({"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]})
    return found
