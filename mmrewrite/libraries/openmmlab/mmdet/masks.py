"""Paste each detection's small mask into the image, all at once."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmrewrite.plugins import replaces


def own_class_masks(head: Any, masks: Tensor, labels: Tensor, are_probabilities: bool) -> Tensor:
    """From [boxes, classes, h, w], return the probabilities for each box's class: [boxes, h, w]."""
    rows = torch.arange(masks.shape[0], device=masks.device)
    masks = masks[:, 0] if head.class_agnostic else masks[rows, labels]
    return masks if are_probabilities else masks.sigmoid()


def _stretch(low: Tensor, high: Tensor, cells: int, pixels: Any) -> Tensor:
    """[boxes, pixels, cells]: the weights of `grid_sample`, within a pixel of low to high."""
    low, high = low[:, None], high[:, None]
    pixel = torch.arange(pixels, device=low.device).float()
    grid = (pixel + 0.5 - low) / (high - low) * 2 - 1
    source = ((torch.where(grid.isinf(), 0, grid) + 1) * cells - 1) / 2
    is_near = (low.floor() - 1 <= pixel) & (pixel < high.ceil() + 1)
    # On a GPU, mmdet pastes into the whole image.
    source = torch.where(is_near, source, -1) if low.is_cpu else source
    cell = torch.arange(cells, device=low.device).float()
    return (1 - (source[:, :, None] - cell).abs()).clamp(min=0)


@replaces(
    "mmdet.models.roi_heads.mask_heads.fcn_mask_head.FCNMaskHead._predict_by_feat_single",
    uses="_do_paste_mask mask_thr_binary class_agnostic ori_shape",
)
def paste_mmdet_masks(
    origin: Any,
    self: Any,
    mask_preds: Tensor,
    bboxes: Tensor,
    labels: Tensor,
    img_meta: Any,
    rcnn_test_cfg: Any,
    rescale: bool = False,
    activate_map: bool = False,
) -> Any:
    """pasted = rows @ mask @ columns', since bilinear sampling on an upright grid is separable.

    The original pastes one detection at a time, and takes the image's size through NumPy.
    """
    (height, width), (across, down) = img_meta["ori_shape"][:2], img_meta["scale_factor"]
    if rescale:
        bboxes /= bboxes.new_tensor([across, down] * 2)
    elif (across, down) != (1, 1):
        height, width = round(height * down), round(width * across)
    masks = own_class_masks(self, mask_preds, labels, activate_map).float()
    rows = _stretch(bboxes[:, 1], bboxes[:, 3], masks.shape[1], height)
    columns = _stretch(bboxes[:, 0], bboxes[:, 2], masks.shape[2], width)
    pasted, threshold = rows @ masks @ columns.mT, rcnn_test_cfg.mask_thr_binary
    return pasted >= threshold if threshold >= 0 else (pasted * 255).to(torch.uint8)
