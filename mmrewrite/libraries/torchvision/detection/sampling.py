"""torchvision's operators that sample between pixels, for runtimes that lack them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmrewrite import OPERATOR_REWRITERS

_NEAR = 5  # samples are over half a pixel apart, so no more of them lie within a pixel's reach


def _bins(ends: Tensor, count: int, aligned: bool) -> tuple[Tensor, Tensor]:
    """Cut each [start, stop] into `count` bins. Returns their starts, and their width."""
    start, length = ends[:, :1], ends[:, 1:] - ends[:, :1]
    width = (length if aligned else length.clamp(min=1)) / count
    return start + torch.arange(count, device=ends.device) * width, width


def _taps(starts: Tensor, width: Tensor, samples: int, side: int) -> tuple[Tensor, Tensor]:
    """Return the two pixels of each sample and their weights, as [2 * samples, region, bin]."""
    steps = torch.arange(samples, device=starts.device).reshape(-1, 1, 1) + 0.5
    at = starts + steps * width / samples
    share = ((at >= -1) & (at <= side)).to(at.dtype) / samples
    at = torch.where(share > 0, at, 0).clamp(0, side - 1)
    low = at.floor()
    pixels = torch.cat([low, (low + 1).clamp(max=side - 1)]).long()
    return pixels, torch.cat([(1 - (at - low)) * share, (at - low) * share])


def _weights(starts: Tensor, width: Tensor, side: int) -> Tensor:
    """Return each pixel's share of each bin, as [region, bin, pixel], with adaptive sampling."""
    count = width.ceil()[..., None, None]
    gap = (width[..., None, None] / count.clamp(min=1)).clamp(min=1e-6)
    pixel = torch.arange(side, device=starts.device)[:, None]
    first = starts[..., None, None] + gap / 2
    number = ((pixel - 1 - first) / gap).floor().clamp(min=0)
    number = number + torch.arange(_NEAR + 1, device=starts.device)
    at = first + number * gap
    shares = (1 - (at.clamp(0, side - 1) - pixel).abs()).clamp(min=0) / count
    return torch.where((number < count) & (at >= -1) & (at <= side), shares, 0).sum(-1)


@OPERATOR_REWRITERS.register_decomposition("torchvision::roi_align", ir="program", fallback=True)
def roi_align_by_axes(
    call: Any,
    x: Tensor,
    rois: Tensor,
    scale: float,
    rows: int,
    cols: int,
    samples: int,
    aligned: bool,
) -> Tensor:
    """Bilinear weights are a product of one for the row and one for the column."""
    count, (channels, height, width) = rois.shape[0], x.shape[1:]
    image, corners = rois[:, 0].long(), rois[:, 1:] * scale - 0.5 * aligned
    down, across = _bins(corners[:, 1::2], rows, aligned), _bins(corners[:, ::2], cols, aligned)
    if samples <= 0:
        weights = _weights(*down, height)
        is_own = image[:, None] == torch.arange(x.shape[0], device=x.device)
        weights = (weights[:, :, None] * is_own[:, None, :, None]).flatten(2)
        lines = weights @ x.permute(0, 2, 3, 1).reshape(-1, width * channels)
        lines = lines.reshape(count, rows, width, channels)
        return (_weights(*across, width)[:, None] @ lines).permute(0, 3, 1, 2)
    (ys, y_weights), (xs, x_weights) = _taps(*down, samples, height), _taps(*across, samples, width)
    table = x.permute(0, 2, 3, 1).reshape(-1, channels)
    total: Any = 0
    for y, y_weight in zip(ys.unbind(), y_weights.unbind(), strict=True):  # to save memory
        index = ((image[:, None] * height + y) * width)[:, :, None] + xs[:, :, None]
        values = table.index_select(0, index.flatten()).reshape(*index.shape, channels)
        total = total + (values * (y_weight[:, :, None] * x_weights[:, :, None])[..., None]).sum(0)
    pooled: Tensor = total.permute(0, 3, 1, 2)
    return pooled


@OPERATOR_REWRITERS.register_decomposition(
    "torchvision::deform_conv2d", ir="program", fallback=True
)
def deform_conv_by_grid_sample(
    call: Any, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *_: Any
) -> Tensor:
    """Sample a value for each tap and output, and mix the taps by a 1x1 convolution."""
    (batch, channels, *sides), (rows, cols) = x.shape, offset.shape[2:]
    kernel, groups = weight.shape[2:], call.offset_groups
    offset = offset.reshape(batch * groups, -1, 2, rows * cols)
    tap, output = (torch.arange(n, device=x.device) for n in (offset.shape[1], rows * cols))
    y = tap[:, None] // kernel[1] * call.dilation_h + output // cols * call.stride_h - call.pad_h
    across = tap[:, None] % kernel[1] * call.dilation_w + output % cols * call.stride_w - call.pad_w
    places = (offset[:, :, 1] + across, offset[:, :, 0] + y)
    grid = [(2 * at + 1) / side - 1 for at, side in zip(places, reversed(sides), strict=True)]
    planes = x.reshape(batch * groups, channels // groups, *sides)
    taps = torch.nn.functional.grid_sample(planes, torch.stack(grid, -1), align_corners=False)
    if call.use_mask:
        taps = taps * mask.reshape(batch * groups, 1, -1, rows * cols)
    taps = taps.reshape(batch, channels * tap.shape[0], rows, cols)
    return torch.conv2d(taps, weight.flatten(1)[..., None, None], bias, groups=call.groups)
