"""Find each keypoint at the peak of its heatmap, enlarged to the size of its box."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from mmrewrite import OPERATOR_REWRITERS
from mmrewrite.plugins import replaces
from mmrewrite.rewriters.onnx_builder import Builder, Value, cat, constant, loop


def _peak_shapes(maps: torch.Tensor, sizes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return maps.new_empty(maps.shape[:2]), maps.new_empty(maps.shape[:2], dtype=torch.int64)


@torch.library.custom_op("mmrewrite::resized_peaks", mutates_args=())
def _peaks(maps: torch.Tensor, sizes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Resize maps[i] to sizes[i], and give the height and flat position of each channel's peak."""
    heights, places = _peak_shapes(maps, sizes)
    for i, size in enumerate(sizes.tolist()):
        enlarged = F.interpolate(maps[i : i + 1], size, mode="bicubic")
        heights[i], places[i] = enlarged[0].flatten(1).max(1)
    return heights, places


_peaks.register_fake(_peak_shapes)


@OPERATOR_REWRITERS.register_translation("mmrewrite::resized_peaks", ir="onnx")
def peaks_in_a_loop(g: Builder, maps: Value, sizes: Value) -> list[Value]:
    """One box at a time: all at the size of the largest would take gigabytes."""
    count, points = maps.size(0), maps.size(1)
    front = cat([constant([1]), constant(points).unsqueeze(0)])

    def find(i: Value) -> tuple[Value, Value]:
        heatmaps = maps.take(0, i).unsqueeze(0).to(torch.float32)
        shape = cat([front, sizes.take(0, i)])
        enlarged = g.op("Resize", heatmaps, None, None, shape, mode="cubic").reshape(points, -1)
        return enlarged.amax(1), enlarged.argmax(1)

    return [found.reshape(count, points) for found in loop(count, find)]


@replaces(
    "torchvision.models.detection.roi_heads.heatmaps_to_keypoints",
    uses="clamp ceil interpolate bicubic argmax",
)
def keypoints_at_peaks(origin: Any, maps: torch.Tensor, rois: torch.Tensor) -> Any:
    """point = corner + (peak + 1/2) * extent / ceil(extent), and its visibility is 1."""
    if not torch.onnx.is_in_onnx_export():  # another format would keep our operator
        return NotImplemented
    corner = rois[:, None, :2]
    extent = (rois[:, None, 2:] - corner).clamp(min=1)
    pixels = extent.ceil()
    width, height = pixels[..., 0].long(), pixels[..., 1].long()
    scores, place = _peaks(maps, torch.cat([height, width], 1))
    peak = torch.stack([place % width, place // width], -1).float()
    points = ((peak + 0.5) * (extent / pixels) + corner).float()
    return torch.cat([points, torch.ones_like(points[..., :1])], -1), scores.float()
