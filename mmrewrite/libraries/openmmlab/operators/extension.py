"""Stand in for `mmcv._ext`, the compiled part that mmcv-lite lacks, for inference.

Each function takes the arguments of its namesake, and gives the results of mmcv's CPU kernel.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmrewrite import ExportError
from mmrewrite.libraries.openmmlab.operators import (
    deformable,
    nms,
    roi_align,
    rotated_nms,
    soft_nms,
)
from mmrewrite.plugins import add_note

_NAME = "mmcv._ext"


def supply_extension() -> None:
    """Make `mmcv._ext` importable, unless a build of it loads."""
    try:
        importlib.import_module(_NAME)
    except ImportError:
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(_NAME, None))
        vars(module)["__getattr__"] = _operator
        sys.modules[_NAME] = module


def _operator(name: str) -> Callable[..., Any]:
    """mmcv asserts on import that each operator exists, so only a call may fail."""
    if name.startswith("_"):
        raise AttributeError(name)

    def call(*args: Any, **kwargs: Any) -> Any:
        if name not in _SUPPLIED:
            raise ExportError(
                f"The model calls mmcv's compiled operator {name}, which this mmcv lacks.\n"
                "Use a layer that is written in torch, or build mmcv from source. mmrewrite "
                f"supplies only {', '.join(_SUPPLIED)}."
            )
        add_note(f"mmcv has no compiled operators here, so mmrewrite supplied {name} in torch.")
        return _SUPPLIED[name](*args, **kwargs)

    return call


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    from torchvision import ops

    return ops.nms(nms.widened(boxes, offset), scores, nms.as_float32(iou_threshold))  # type: ignore[no-any-return]


def _softnms(boxes: Tensor, scores: Tensor, dets: Tensor, **options: Any) -> Tensor:
    decayed, kept = soft_nms.decay(boxes, scores, **options)
    dets[: len(kept)] = torch.cat([boxes[kept], decayed[:, None]], 1)
    return kept


def _nms_rotated(boxes: Tensor, scores: Tensor, *others: Any) -> Tensor:
    _order, _sorted_boxes, _labels, iou_threshold, _has_labels = others
    order = scores.argsort(descending=True, stable=True)
    return order[rotated_nms.survivors(boxes[order, :5], None, iou_threshold)]


def _roi_align(input: Tensor, rois: Tensor, output: Tensor, *argmax: Tensor, **o: Any) -> None:
    size, mode = (o["aligned_height"], o["aligned_width"]), "avg" if o["pool_mode"] else "max"
    settings = o["spatial_scale"], o["sampling_ratio"], mode, o["aligned"]
    output.copy_(roi_align.pool(input, rois, size, *settings))


def _deform_conv(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *buffers: Tensor, **o: Any
) -> None:
    settings = ((o[f"{key}H"], o[f"{key}W"]) for key in ("d", "pad", "dilation"))
    output.copy_(deformable.convolve(input, offset, None, weight, None, *settings))


def _modulated_deform_conv(*tensors: Tensor, **o: Any) -> None:
    input, weight, bias, _, offset, mask, output, _ = tensors
    settings = ((o[f"{key}_h"], o[f"{key}_w"]) for key in ("stride", "pad", "dilation"))
    given = bias if o["with_bias"] else None
    output.copy_(deformable.convolve(input, offset, mask, weight, given, *settings))


def _deformable_attention(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, **_: Any
) -> Tensor:
    return deformable.attend(value, shapes, locations, weights)


_SUPPLIED: dict[str, Callable[..., Any]] = {
    "nms": _nms,
    "softnms": _softnms,
    "nms_rotated": _nms_rotated,
    "roi_align_forward": _roi_align,
    "deform_conv_forward": _deform_conv,
    "modulated_deform_conv_forward": _modulated_deform_conv,
    "ms_deform_attn_forward": _deformable_attention,
}
