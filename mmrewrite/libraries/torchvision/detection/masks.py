"""Paste each detection's small mask into the image, all at once."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from mmrewrite.plugins import replaces


def _stretch(low: torch.Tensor, high: torch.Tensor, cells: int, pixels: Any) -> torch.Tensor:
    """[boxes, pixels, cells]: linear interpolation of the cells onto pixels low to high, else 0."""
    low, high = low[:, None], high[:, None]
    pixel = torch.arange(pixels, device=low.device).to(low.dtype)
    step = torch.full_like(low, cells) / (high - low + 1).clamp(min=1)
    source = (step * (pixel - low + 0.5) - 0.5).clamp(0, cells - 1)
    source = torch.where((low <= pixel) & (pixel <= high), source, -1)
    cell = torch.arange(cells, device=low.device).to(low.dtype)
    return (1 - (source[:, :, None] - cell).abs()).clamp(min=0)


@replaces(
    "torchvision.models.detection.roi_heads.paste_masks_in_image",
    uses="expand_masks expand_boxes paste_mask_in_image",
)
def paste_masks_by_products(
    origin: Any, masks: torch.Tensor, boxes: torch.Tensor, img_shape: Any, padding: int = 1
) -> torch.Tensor:
    """pasted = rows @ mask @ columns', since bilinear resizing and placing are both separable.

    That needs no loop over the detections. A box grows with its mask's border of zeros.
    """
    framed = F.pad(masks[:, 0], [padding] * 4)
    low, high = boxes[:, :2], boxes[:, 2:]
    centre, half = (high + low) * 0.5, (high - low) * 0.5 * (framed.shape[-1] / masks.shape[-1])
    dtype = torch.promote_types(masks.dtype, torch.float32)
    low, high = ((corner.long()).to(dtype) for corner in (centre - half, centre + half))
    rows = _stretch(low[:, 1], high[:, 1], framed.shape[-2], img_shape[0])
    columns = _stretch(low[:, 0], high[:, 0], framed.shape[-1], img_shape[1])
    return (rows @ framed.to(dtype) @ columns.mT).to(masks.dtype)[:, None]
