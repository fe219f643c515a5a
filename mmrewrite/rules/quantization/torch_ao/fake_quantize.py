"""The `FakeQuantize` modules of quantization-aware training, as Q and DQ on their present grids."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmrewrite.capture.sizes.derived_sizes import untraced
from mmrewrite.rules.quantization.torch_ao.tensors import Grid


def frozen_forward(module: Any) -> Callable[[Tensor], Tensor]:
    """Return what the module does now, without reading its switches and its grid from tensors."""
    observer = type(module.activation_post_process).__name__
    if module.observer_enabled.item() and observer != "FixedQParamsObserver":
        return _still_observing
    if not module.fake_quant_enabled.item():
        return lambda x: x
    axis, limits = module.ch_axis, (module.quant_min, module.quant_max)
    if type(module).__name__.startswith("Fused"):  # each call works the grid out from the range
        count = module.scale.numel()
        module = copy.deepcopy(module)
        module(torch.zeros([1] * max(axis, 0) + [count, 1]))
    return functools.partial(_round, module.scale.clone(), module.zero_point.clone(), axis, *limits)


def _still_observing(x: Tensor) -> Tensor:
    raise NotImplementedError(
        "the observer of a FakeQuantize is still on, so each call would change its scale. Call "
        "model.apply(torch.ao.quantization.disable_observer) first"
    )


def _round(scales: Tensor, zeros: Tensor, axis: int, low: int, high: int, x: Tensor) -> Tensor:
    dtype = torch.uint8 if low >= 0 else torch.int8
    if (
        zeros.is_floating_point()
        or not torch.iinfo(dtype).min <= low < high <= torch.iinfo(dtype).max
    ):
        shape = [-1, *[1] * (x.ndim - axis - 1)] if scales.numel() > 1 else []
        scales, zeros = scales.view(shape), zeros.view(shape)
        steps = x * (1 / scales)
        steps = (steps + zeros).round() if zeros.is_floating_point() else steps.round() + zeros
        return (steps.clamp(low, high) - zeros) * scales
    if scales.numel() == 1:
        with untraced():
            grid = Grid(float(scales), int(zeros), low, high, dtype)
        return grid.quantize(x).dequantize()
    operators, grids = torch.ops.quantized_decomposed, (scales, zeros, axis, low, high, dtype)
    return operators.dequantize_per_channel(operators.quantize_per_channel(x, *grids), *grids)  # type: ignore[no-any-return]
