"""Pool the features under each region of interest."""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite import OPERATOR_REWRITERS
from mmrewrite.plugins import example_of, register_lazy_attributes, replaces, untraced
from mmrewrite.rewriters.onnx_builder import Builder, Value, full

register_lazy_attributes("torchvision.ops.poolers.MultiScaleRoIAlign", "scales", "map_levels")


@replaces("torchvision.ops.poolers._setup_scales", uses="_infer_scale initLevelMapper")
def pyramid_scales_of_example(
    origin: Any,
    features: list[torch.Tensor],
    image_shapes: list[tuple[int, int]],
    canonical_scale: int,
    canonical_level: int,
) -> Any:
    """`MultiScaleRoIAlign` keeps the scales of its first call for good. That is the example."""
    maps: Any = [[example_of(side) for side in level.shape[-2:]] for level in features]
    images = [tuple(example_of(side) for side in shape) for shape in image_shapes]
    if any(None in shape for shape in (*maps, *images)):
        return NotImplemented
    with untraced():
        levels = [torch.empty(shape, device="meta") for shape in maps]
        return origin(levels, images, canonical_scale, canonical_level)


def _pooled_shapes(x: torch.Tensor, rois: torch.Tensor, scale: float, rows: int, cols: int) -> Any:
    shape = (rois.shape[0], x.shape[1], rows, cols)
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int32)


@OPERATOR_REWRITERS.register_translation("torchvision::roi_pool", ir="onnx", shapes=_pooled_shapes)
def max_roi_pool(g: Builder, x: Value, rois: Value, scale: float, rows: int, cols: int) -> Any:
    """The second result, where each maximum lay, serves only the gradient."""
    if any(user.args[1] == 1 and user.users for user in g.node.users):
        raise NotImplementedError("ONNX's MaxRoiPool doesn't say where each maximum lay.")
    inputs = x.to(torch.float32), rois.to(torch.float32)
    pooled = g.op("MaxRoiPool", *inputs, pooled_shape=[rows, cols], spatial_scale=float(scale))
    return pooled, full(pooled.shape, 0, torch.int32)


def _own_channels(x: torch.Tensor, rois: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    """Position-sensitive pooling reads bin (i, j) of output c from channel (c, i, j)."""
    channels = torch.arange(x.shape[1], dtype=torch.int32, device=x.device)
    return channels.view(1, -1, rows, cols).expand(rois.shape[0], -1, -1, -1)


@OPERATOR_REWRITERS.register_decomposition("torchvision::ps_roi_align", fallback=True, shapes=True)
def ps_roi_align_by_roi_align(
    call: Any, x: torch.Tensor, rois: torch.Tensor, scale: float, rows: int, cols: int, samples: int
) -> Any:
    """Pool every bin of every channel, and keep each channel's own."""
    pooled = torch.ops.torchvision.roi_align(x, rois, scale, rows, cols, samples, True)
    bins, count = rows * cols, rois.shape[0]
    channel = torch.arange(x.shape[1], device=x.device)
    own = pooled.flatten(1).index_select(1, channel * bins + channel % bins)
    return own.view(count, x.shape[1] // bins, rows, cols), _own_channels(x, rois, rows, cols)


def _bin_edges(ends: torch.Tensor, bins: int, side: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Cut each [start, stop] of `ends` into bins of whole pixels, which may overlap."""
    ends = ends.sign() * (ends.abs() + 0.5).floor()  # halves round away from zero
    start, stop = ends[:, :1], ends[:, 1:]
    steps = torch.arange(bins + 1, dtype=ends.dtype, device=ends.device)
    cuts = steps * ((stop - start).clamp(min=1) / bins)
    low, high = cuts[:, :-1].floor() + start, cuts[:, 1:].ceil() + start
    return low.long().clamp(0, side - 1), high.long().clamp(0, side - 1)


@OPERATOR_REWRITERS.register_decomposition("torchvision::ps_roi_pool", fallback=True, shapes=True)
def ps_roi_pool_by_sums(
    call: Any, x: torch.Tensor, rois: torch.Tensor, scale: float, rows: int, cols: int
) -> Any:
    """The sum over a bin is four entries of a table of running sums."""
    height, width = x.shape[-2:]
    table = torch.nn.functional.pad(x.double().cumsum(2).cumsum(3), (1, 0, 1, 0))
    top, bottom = (e[:, None, :, None] for e in _bin_edges(rois[:, 2::2] * scale, rows, height))
    left, right = (e[:, None, None, :] for e in _bin_edges(rois[:, 1::2] * scale, cols, width))
    channels = _own_channels(x, rois, rows, cols)
    plane = rois[:, 0].long()[:, None, None, None] * x.shape[1] + channels

    def at(row: torch.Tensor, col: torch.Tensor) -> torch.Tensor:
        return table.flatten()[(plane * (height + 1) + row) * (width + 1) + col]

    total = at(bottom, right) - at(top, right) - at(bottom, left) + at(top, left)
    area = (bottom - top) * (right - left)
    return torch.where(area > 0, total / area.clamp(min=1), 0).to(x.dtype), channels
