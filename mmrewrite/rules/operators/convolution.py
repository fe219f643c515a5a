"""Convolutions that ONNX's Conv and ConvTranspose can't express."""

from __future__ import annotations

import math
from typing import Any

import torch

from mmrewrite.onnx.builder import Builder, Size, Value, arange
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import (
    along,
    aten,
    decomposition,
    per_axis,
    static,
    translation,
)


def _pads_past_stride(call: OperatorCall) -> bool:
    pairs = zip(call.output_padding, call.stride, strict=False)
    return (
        call.transposed
        and static(call.groups)
        and any(static(extra) and extra >= step for extra, step in pairs)
    )


@translation("convolution", when=_pads_past_stride)
def transposed_convolution_padded(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    _: bool,
    extra: list[int],
    groups: int,
) -> Value:
    """With dilation, torch allows more output padding than ONNX does. Pad and crop afterwards."""
    stride, padding, dilation, extra = (
        per_axis(values, x.ndim - 2) for values in (stride, padding, dilation, extra)
    )
    y = g.op("ConvTranspose", x, weight, strides=stride, dilations=dilation, group=groups)
    for dim, (crop, more) in enumerate(zip(padding, extra, strict=True), 2):
        y = y.pad(dim, 0, more)
        y = y.slice(dim, crop, y.size(dim) - crop)
    return y if bias is None else y + along(bias, 1, y.ndim)


def _has_dynamic_groups(call: OperatorCall) -> bool:
    return not static(call.groups)


@decomposition("conv1d.default conv2d.default conv3d.default", when=_has_dynamic_groups)
def convolution_in_general_form(
    call: OperatorCall,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
) -> torch.Tensor:
    return aten.convolution(x, weight, bias, stride, padding, dilation, False, [0], groups)  # type: ignore[no-any-return]


def _spread(x: Value, dim: int, step: int) -> Value:
    """Put `step - 1` zeros between neighbours."""
    spaced = x.unsqueeze(dim + 1).pad(dim + 1, 0, step - 1).flatten(dim, dim + 1)
    return spaced.slice(dim, 0, spaced.size(dim) - step + 1)


@translation("convolution", when=_has_dynamic_groups)
def convolution_by_products(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    extra: list[int],
    groups: Size,
) -> Value:
    """Each group's output is its weights times its windows, as matrices.

    ONNX needs a constant number of groups, and a kernel for each sample makes it the batch size.
    A transposed convolution is a plain one of the spread input with the mirrored kernel.
    """
    rank, batch, kernel = x.ndim - 2, x.size(0), weight.shape[2:]
    weight = weight.reshape(groups, weight.size(0) // groups, *weight.shape[1:])
    weight = weight.movedim(1, 2) if transposed else weight
    settings = (per_axis(values, rank) for values in (stride, padding, dilation, extra))
    counts = []
    for axis, (width, step, pad, gap, more) in enumerate(zip(kernel, *settings, strict=True)):
        dim, reach = 2 + 2 * axis, (width - 1) * gap
        if transposed:
            x = _spread(x, dim, step).pad(dim, reach - pad, reach - pad + more)
            weight, step = weight.flip(3 + axis), 1
        else:
            x = x.pad(dim, pad, pad)
        counts.append((x.size(dim) - reach - 1) // step + 1)
        x = x.take(dim, (arange(width) * gap).unsqueeze(1) + arange(counts[-1]) * step)
    weight = weight.flatten(2)
    x = x.permute(0, 1, *range(2, x.ndim, 2), *range(3, x.ndim, 2))
    y = weight @ x.reshape(batch, groups, weight.size(2), math.prod(counts))
    y = y.reshape(batch, groups * weight.size(1), *counts)
    return y if bias is None else y + along(bias, 1, y.ndim)
