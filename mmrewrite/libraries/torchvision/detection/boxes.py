"""Boxes from regressed offsets, however few there are."""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite.plugins import replaces, static


@replaces("torchvision.models.detection._utils.BoxCoder.decode", uses="cat reshape decode_single")
def decode_any_count(
    origin: Any, self: Any, rel_codes: torch.Tensor, boxes: list[torch.Tensor]
) -> Any:
    """[n, 4 k] -> [n, k, 4]. With k spelt out, n = 0 needs no branch of its own."""
    if rel_codes.ndim != 2 or static(*(part.shape[0] for part in boxes)):
        return NotImplemented
    anchors, width = torch.cat(list(boxes)), rel_codes.shape[1]
    count = anchors.shape[0]
    return self.decode_single(rel_codes.reshape(count, width), anchors).reshape(
        count, width // 4, 4
    )
