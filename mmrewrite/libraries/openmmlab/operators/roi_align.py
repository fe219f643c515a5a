"""mmcv's RoIAlign by torchvision's, which has the same samples and takes their average."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmrewrite import OPERATOR_REWRITERS
from mmrewrite.plugins import replaces
from mmrewrite.rewriters.onnx_builder import Builder, Value, full, loop, where

_NO_SAMPLE = -10_000.0  # where mmcv's search for the maximum starts


def pool(
    x: Tensor, rois: Tensor, size: Any, scale: float, samples: int, mode: str, aligned: bool
) -> Tensor:
    """Pool each region into `size` bins. Without `samples`, a bin has about one for each pixel."""
    from torchvision import ops

    rows, columns = (size, size) if isinstance(size, int) else size
    rois = rois.to(x.dtype)
    if mode == "avg":
        return ops.roi_align(x, rois, (rows, columns), scale, max(samples, 0), aligned)  # type: ignore[no-any-return]
    moved, is_sampled = _moved_to_each_sample(rois, rows, columns, scale, samples, aligned)
    # Any format but ONNX would keep our operator, and then not run without mmrewrite.
    largest = _LARGEST_CENTRE if torch.onnx.is_in_onnx_export() else _largest_centre
    return torch.where(
        is_sampled[:, None, None, None], largest(x, moved, rows, columns), _NO_SAMPLE
    )


def _moved_to_each_sample(
    rois: Tensor, rows: int, columns: int, scale: float, samples: int, aligned: bool
) -> tuple[Tensor, Tensor]:
    """For each sample of a bin, the regions that have it at their bins' centres.

    A region with fewer samples than the others repeats its last, which changes no maximum.
    """
    start = rois[:, 1:3] * scale + (0 if aligned else 0.5)
    extent = rois[:, 3:] * scale - rois[:, 1:3] * scale
    extent = extent if aligned else extent.clamp(min=1)
    bins = torch.stack([extent[:, 0] / columns, extent[:, 1] / rows], 1)
    counts = torch.full_like(bins, samples) if samples > 0 else bins.ceil()
    side: Any = samples
    if samples <= 0:
        side = torch.cat([counts.flatten(), counts.new_ones(1)]).max().long().item()
    steps = torch.arange(side * side, device=rois.device)
    grid = torch.stack([steps % side, steps // side], 1)[:, None].to(rois.dtype)
    each = counts.clamp(min=1)
    start = start + bins * ((torch.minimum(grid, each - 1) + 0.5) / each - 0.5)
    images = rois[:, :1].expand(side * side, -1, -1)
    return torch.cat([images, start, start + extent], 2), (counts[:, 0] > 0) & (counts[:, 1] > 0)


def _largest_centre(x: Tensor, moved: Tensor, rows: int, columns: int) -> Tensor:
    largest = x.new_full((moved.shape[1], x.shape[1], rows, columns), _NO_SAMPLE)
    for rois in moved:
        centres = torch.ops.torchvision.roi_align(x, rois, 1.0, rows, columns, 1, True)
        largest = torch.where(centres > largest, centres, largest)
    return largest


_LARGEST_CENTRE = torch.library.custom_op(
    "mmrewrite::roi_align_max", _largest_centre, mutates_args=()
)


@_LARGEST_CENTRE.register_fake
def _pooled_shape(x: Tensor, moved: Tensor, rows: int, columns: int) -> Tensor:
    return x.new_empty(moved.shape[1], x.shape[1], rows, columns)


@OPERATOR_REWRITERS.register_translation("mmrewrite::roi_align_max", ir="onnx")
def roi_align_max_as_loop(g: Builder, x: Value, moved: Value, rows: int, columns: int) -> Value:
    """ONNX's own mode "max" compares the four weighted pixels of a sample, and not the samples."""
    images, corners = moved.take(0, 0).take(1, 0).long(), moved.slice(2, 1)
    options: Any = {"output_height": rows, "output_width": columns, "sampling_ratio": 1}
    options["coordinate_transformation_mode"] = "half_pixel"

    def step(index: Value, largest: Value) -> list[Value]:
        centres = g.op("RoiAlign", x, corners.take(0, index), images, **options)
        return [where(centres > largest, centres, largest)]

    nothing = full([moved.size(1), x.size(1), rows, columns], _NO_SAMPLE, x.dtype)
    return loop(moved.size(0), step, nothing)[0]


@replaces("mmcv.ops.roi_align.RoIAlignFunction.forward", uses="ext_module roi_align_forward")
def mmcv_roi_align(
    origin: Any,
    ctx: Any,
    input: Tensor,
    rois: Tensor,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    return pool(input, rois, output_size, spatial_scale, sampling_ratio, pool_mode, aligned)
