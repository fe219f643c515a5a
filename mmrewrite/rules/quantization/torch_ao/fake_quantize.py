"""The fake quantization of quantization-aware training, as Q and DQ on the present grids."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from mmrewrite.capture.sizes.derived_sizes import untraced
from mmrewrite.rules.quantization.torch_ao.tensors import Function, Grid


def still_observing() -> NoReturn:
    """Stop the capture at an observer that is on."""
    raise NotImplementedError(
        "the observer of a FakeQuantize is still on, so each call would change its scale. Call "
        "model.apply(torch.ao.quantization.disable_observer) first"
    )


def _fused(x: Tensor, observes: Tensor, rounds: Tensor, *rest: Any) -> Tensor:
    """Each call works the grid out from the observed range, and writes it to its arguments."""
    _, low, high, axis, *_ = rest[4:]
    with untraced():
        if observes.item():
            still_observing()
        if not rounds.item():
            return x
        state = [tensor.clone() for tensor in rest[:4]]
        sample = torch.zeros([1] * max(axis, 0) + [state[2].numel(), 1])
        torch.fused_moving_avg_obs_fake_quant(sample, observes, rounds, *state, *rest[4:])
    return _per_channel(x, state[2], state[3], axis, low, high)


def _per_tensor(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> Tensor:
    with untraced():
        scale, zero = torch.as_tensor(scale), torch.as_tensor(zero)
    return _per_channel(x, scale, zero, 0, low, high)


def _per_channel(
    x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int
) -> Tensor:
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


# Each takes the real values of the buffers that hold its grid.
FAKE_QUANTIZERS: dict[str, Function] = {
    "fused_moving_avg_obs_fake_quant": _fused,
    "fake_quantize_per_tensor_affine": _per_tensor,
    "fake_quantize_per_channel_affine": _per_channel,
}
