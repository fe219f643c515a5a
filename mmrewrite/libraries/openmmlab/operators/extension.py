"""Stand in for `mmcv._ext`, the compiled part that mmcv-lite lacks, for inference."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys
from typing import Any

import torch
from torch import Tensor

from mmrewrite import RewriteError

_NAME = "mmcv._ext"


def supply_extension() -> None:
    """Make `mmcv._ext` importable, unless a build of it loads."""
    try:
        importlib.import_module(_NAME)
    except ImportError:
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(_NAME, None))
        vars(module).update(nms=_nms, roi_align_forward=_roi_align, __getattr__=_missing)
        sys.modules[_NAME] = module


def _missing(name: str) -> Any:
    """mmcv asserts on import that each operator exists, so only a call may fail."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise RewriteError(f"The model calls mmcv's compiled operator {name}, which is absent.")

    return refuse


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    from torchvision.ops import nms

    return nms(torch.cat([boxes[:, :2], boxes[:, 2:] + offset], 1), scores, iou_threshold)


def _roi_align(input: Tensor, rois: Tensor, output: Tensor, *_: Tensor, **options: Any) -> None:
    from torchvision.ops import roi_align

    if options["pool_mode"] == 0:
        _missing("roi_align_forward with pool_mode='max'")()
    settings = (options[key] for key in ("spatial_scale", "sampling_ratio", "aligned"))
    output.copy_(roi_align(input, rois, output.shape[2:], *settings))
