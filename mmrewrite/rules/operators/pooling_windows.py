"""Pools of a dynamic size or window. ONNX takes a window only as a constant."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from mmrewrite.rules.operators.common import INF, capture, known, per_axis, static
from mmrewrite.torch_compat.fake_kernels import is_traced

_F = "torch.nn.functional"


def _pooled(
    x: torch.Tensor, rank: int, window: tuple[Any, Any, Any], reduce: Callable[..., Any], fill: Any
) -> Any:
    """A mean or a maximum over a box is the same over each of its axes in turn."""
    kernel, stride, padding = window
    kernel, padding = per_axis(kernel, rank), per_axis(padding, rank)
    stride = kernel if stride is None or (isinstance(stride, list) and not stride) else stride
    stride = per_axis(stride, rank)
    if static(*kernel, *stride, *padding):
        return NotImplemented
    if not _all_are(padding, 0):
        x = torch.constant_pad_nd(x, [n for n in reversed(padding) for _ in range(2)], fill)
    for dim, width, step in zip(range(x.ndim - rank, x.ndim), kernel, stride, strict=True):
        if known(width == x.shape[dim]):
            x = reduce(x, dim, keepdim=True)
            continue
        starts = torch.arange((x.shape[dim] - width) // step + 1, device=x.device) * step
        windows = starts[:, None] + torch.arange(width, device=x.device)
        x = reduce(x[(*[slice(None)] * dim, windows)], dim + 1)
    return x


def _rank(function: Any) -> int:
    return int(inspect.unwrap(function).__name__.removesuffix("d")[-1])


@capture(f"{_F}.avg_pool1d {_F}.avg_pool2d {_F}.avg_pool3d")
def mean_over_dynamic_window(
    origin: Any,
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Any:
    if ceil_mode or divisor_override is not None:
        return NotImplemented
    settings = _rank(origin), (kernel_size, stride, padding), torch.mean, 0
    mean = _pooled(input, *settings)
    if mean is NotImplemented or count_include_pad:
        return mean
    return mean / _pooled(torch.ones_like(input), *settings)


@capture(f"{_F}.max_pool1d {_F}.max_pool2d {_F}.max_pool3d")
def maximum_over_dynamic_window(
    origin: Any,
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if ceil_mode or return_indices or not _all_are(dilation, 1):
        return NotImplemented
    lowest = -INF if input.is_floating_point() else torch.iinfo(input.dtype).min
    return _pooled(input, _rank(origin), (kernel_size, stride, padding), torch.amax, lowest)


@capture(f"{_F}.max_pool1d")
def maximum_along_dynamic_length(
    origin: Any,
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """PyTorch's kernel for one axis fixes the sizes at the example's. That for two doesn't."""
    has_fixed_window = not is_traced(kernel_size, stride, padding)
    if return_indices or not (has_fixed_window and is_traced(input)) or static(*input.shape):
        return NotImplemented
    settings = (1, kernel_size), (1, stride or kernel_size), (0, padding), (1, dilation)
    size, step, pad, gap = ([across, *per_axis(along, 1)] for across, along in settings)
    return torch.max_pool2d(input.unsqueeze(-2), size, step, pad, gap, ceil_mode).squeeze(-2)


def _all_are(values: Any, wanted: int) -> bool:
    return all(known(value == wanted) for value in per_axis(values, 1))
