"""The positions of M-RoPE, for Qwen2-VL and its kin, as a formula.

transformers walks each prompt with `itertools.groupby` and takes each image's grid from an
iterator. Here a prompt is a row of segments: one text token, or one run of image or video tokens.
A segment has a grid, which is 1 x 1 x 1 for text. Its tokens' positions are their coordinates in
that grid plus its start, and the next segment starts one past the largest of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmrewrite.plugins import replaces

Rule = Callable[..., tuple[Tensor, Tensor]]

_IMAGE, _VIDEO = 1, 2  # in `mm_token_type_ids`
_USES = "groupby get_vision_position_ids spatial_merge_size"


def _replaces_rope_index(*classes: str, uses: str = "") -> Callable[[Rule], Rule]:
    """Decorate a rule for `get_rope_index` of each "folder.Class" among transformers' models."""

    def declare(rule: Rule) -> Rule:
        for folder, name in (each.split(".") for each in classes):
            target = f"transformers.models.{folder}.modeling_{folder}.{name}.get_rope_index"
            rule = replaces(target, uses=f"{_USES} {uses}")(rule)
        return rule

    return declare


@_replaces_rope_index("qwen2_vl.Qwen2VLModel", "paddleocr_vl.PaddleOCRVLModel")
def mrope_positions(
    origin: Rule,
    self: nn.Module,
    input_ids: Tensor,
    mm_token_type_ids: Tensor,
    image_grid_thw: Tensor | None = None,
    video_grid_thw: Tensor | None = None,
    attention_mask: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, Tensor]:
    """A video is one segment, whose frames are one position apart."""
    grids = image_grid_thw, video_grid_thw
    return _rope_index(self, input_ids, mm_token_type_ids, attention_mask, grids)


@_replaces_rope_index("qwen2_5_vl.Qwen2_5_VLModel", uses="tokens_per_second")
def mrope_positions_by_time(
    origin: Rule,
    self: Any,
    input_ids: Tensor,
    mm_token_type_ids: Tensor,
    image_grid_thw: Tensor | None = None,
    video_grid_thw: Tensor | None = None,
    second_per_grid_ts: Tensor | Sequence[float] | None = None,
    attention_mask: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, Tensor]:
    """A video's frames are `tokens_per_second` positions apart for each second between them."""
    grids, intervals = (image_grid_thw, video_grid_thw), None
    if video_grid_thw is not None:
        rate, seconds = self.config.vision_config.tokens_per_second, second_per_grid_ts
        if seconds is None:
            intervals = torch.full_like(video_grid_thw[:, 0], rate)
        elif isinstance(seconds, Tensor):
            intervals = rate * seconds
        else:
            intervals = torch.tensor([rate * each for each in seconds], device=input_ids.device)
    return _rope_index(self, input_ids, mm_token_type_ids, attention_mask, grids, intervals)


@_replaces_rope_index(
    "qwen3_vl.Qwen3VLModel",
    "qwen3_vl_moe.Qwen3VLMoeModel",
    "qwen3_5.Qwen3_5Model",
    "qwen3_5_moe.Qwen3_5MoeModel",
    "glm4v.Glm4vModel",
    "glm4v_moe.Glm4vMoeModel",
    "glm46v.Glm46VModel",
    "glm_ocr.GlmOcrModel",
    uses="repeat_interleave",
)
def mrope_positions_by_frame(
    origin: Rule,
    self: nn.Module,
    input_ids: Tensor,
    mm_token_type_ids: Tensor,
    image_grid_thw: Tensor | None = None,
    video_grid_thw: Tensor | None = None,
    attention_mask: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, Tensor]:
    """Each frame of a video is a segment, as there is a timestamp between any two."""
    if video_grid_thw is not None:
        frames = video_grid_thw[:, 1:].repeat_interleave(video_grid_thw[:, 0], dim=0)
        video_grid_thw = F.pad(frames, (1, 0), value=1)
    grids = image_grid_thw, video_grid_thw
    return _rope_index(self, input_ids, mm_token_type_ids, attention_mask, grids)


def _rope_index(
    model: Any,
    input_ids: Tensor,
    types: Tensor,
    mask: Tensor | None,
    grids: tuple[Tensor | None, Tensor | None],
    intervals: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the positions, 3 x batch x length, and each row's next position less its length.

    `grids` are the images' and the videos'. `intervals` has each video's step from frame to frame.
    """
    kept = (torch.ones_like(input_ids) if mask is None else mask != 0).long()
    rank = (kept.cumsum(1) - 1).clamp(min=0)
    # With the padding moved to the end as type -1, each segment is described at its first token.
    types = torch.zeros_like(kept).scatter_add(1, rank, (types.long() + 1) * kept) - 1
    is_first = types != F.pad(types, (1, 0), value=-1)[:, :-1]
    shape = (types == 0).long()[..., None].expand(-1, -1, 3)
    interval = torch.ones_like(types, dtype=torch.float32)
    merge = model.config.vision_config.spatial_merge_size
    for kind, grid in zip((_IMAGE, _VIDEO), grids, strict=True):
        if grid is not None:
            starts = is_first & (types == kind)
            merged = torch.cat([grid[:, :1], grid[:, 1:] // merge], 1)
            shape = shape + _dealt(merged.long(), starts)
            if kind == _VIDEO and intervals is not None:
                interval = torch.where(starts, _dealt(intervals[:, None], starts)[..., 0], interval)
    frames, height, width = shape.unbind(2)
    count = frames * height * width
    span = torch.maximum(((frames - 1) * interval).long() + 1, torch.maximum(height, width))
    span = span * (count > 0)
    ends = count.cumsum(1)
    rank = torch.minimum(rank, ends[:, -1:] - 1)  # a lone position is broadcast over its row
    segment = _ends_reached(ends).gather(1, rank)
    first, start, height, width, interval = (
        each.gather(1, segment)
        for each in (ends - count, span.cumsum(1) - span, height, width, interval)
    )
    index = rank - first
    time = (index // (height * width) * interval).long()
    positions = (torch.stack([time, index // width % height, index % width]) + start) * kept
    return positions.to(input_ids.dtype), (span - kept).sum(1, keepdim=True)


def _dealt(rows: Tensor, places: Tensor) -> Tensor:
    """Give the true `places` one of `rows` each, in reading order, and the others a row of 0."""
    number = places.flatten().long().cumsum(0).view_as(places) * places
    return F.pad(rows, (0, 0, 1, 0))[number]


def _ends_reached(ends: Tensor) -> Tensor:
    """out[b, k] is how many of ends[b] are at most k, for k up to the length of a row."""
    counts = F.pad(torch.zeros_like(ends), (0, 1))
    return counts.scatter_add(1, ends, torch.ones_like(ends)).cumsum(1)
