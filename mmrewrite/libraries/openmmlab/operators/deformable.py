"""Deformable convolution and multi-scale deformable attention, at dynamic sizes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mmrewrite.plugins import replaces

_ATTENTION = "mmcv.ops.multi_scale_deform_attn"


def convolve(
    x: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    *settings: Any,
) -> Tensor:
    """`settings` are the stride, padding and dilation. The tensors' shapes give the groups."""
    from torchvision import ops

    x, mask, weight, bias = (t if t is None else t.type_as(offset) for t in (x, mask, weight, bias))  # type: ignore[assignment]
    return ops.deform_conv2d(x, offset, weight, bias, *settings, mask=mask)  # type: ignore[no-any-return]


@replaces("mmcv.ops.deform_conv.DeformConv2dFunction.forward", uses="deform_conv_forward")
def mmcv_deform_conv(
    origin: Any,
    ctx: Any,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    return convolve(input, offset, None, weight, None, stride, padding, dilation)


@replaces(
    "mmcv.ops.modulated_deform_conv.ModulatedDeformConv2dFunction.forward",
    uses="modulated_deform_conv_forward",
)
def mmcv_modulated_deform_conv(
    origin: Any,
    ctx: Any,
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    return convolve(input, offset, mask, weight, bias, stride, padding, dilation)


def attend(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """Sum, over levels and points, each weight times the level's map sampled at its location.

    `value` is [batch, pixels of all levels, heads, channels], and `shapes` holds each level's
    height and width as data. `weights` is [batch, queries, heads, levels, points].
    """
    batch, _, heads, channels = value.shape
    queries, levels = weights.shape[1], weights.shape[3]
    maps = value.permute(0, 2, 3, 1).flatten(0, 1)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)
    weights = weights.transpose(1, 2).flatten(0, 1)
    start, total = 0, None
    for level in range(levels):
        height, width = _positive(shapes[level, 0]), _positive(shapes[level, 1])
        torch._check(start + height * width <= maps.shape[2])
        image = maps.narrow(2, start, height * width).unflatten(2, (height, width))
        sampled = F.grid_sample(image, grids[:, :, level], align_corners=False)
        summed = (sampled * weights[:, None, :, level]).sum(-1)
        start, total = start + height * width, summed if total is None else total + summed
    assert total is not None
    return total.reshape(batch, heads * channels, queries).transpose(1, 2).contiguous()


def _positive(size: Tensor) -> Any:
    number = size.item()
    torch._check(number > 0)
    return number


@replaces(f"{_ATTENTION}.multi_scale_deformable_attn_pytorch", uses="split grid_sample")
def mmcv_deformable_attention(
    origin: Any,
    value: Tensor,
    value_spatial_shapes: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """The original passes tensors where sizes belong."""
    return attend(value, value_spatial_shapes, sampling_locations, attention_weights)


@replaces(f"{_ATTENTION}.MultiScaleDeformableAttnFunction.forward", uses="ms_deform_attn_forward")
def mmcv_deformable_attention_kernel(
    origin: Any,
    ctx: Any,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: Any,
) -> Tensor:
    """What the layer calls on a GPU."""
    locations, weights = sampling_locations.type_as(value), attention_weights.type_as(value)
    return attend(value, value_spatial_shapes, locations, weights)
