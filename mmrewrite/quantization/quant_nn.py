"""Linear and convolution layers that round their input and their weight.

Each takes the arguments, and has the parameters, of the torch layer that it derives from, and gives
that layer's results until it is calibrated.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import nn

from mmrewrite.quantization.quantizer import SMALLEST_SCALE, QuantDescriptor, TensorQuantizer
from mmrewrite.quantization.state import Switched

__all__ = ["QuantConv1d", "QuantConv2d", "QuantConv3d", "QuantLinear", "TensorQuantizer"]


class QuantLayer(Switched):
    """What the quantized layers share."""

    default_quant_desc_input: ClassVar[QuantDescriptor] = QuantDescriptor()
    default_quant_desc_weight: ClassVar[QuantDescriptor] = QuantDescriptor(7, 0, symmetric=True)
    weight: torch.Tensor
    bias: torch.Tensor | None

    def __init__(
        self,
        *args: Any,
        quant_desc_input: QuantDescriptor | None = None,
        quant_desc_weight: QuantDescriptor | None = None,
        **kwargs: Any,
    ):
        super().__init__(*args, **kwargs)
        self.add_quantizers(quant_desc_input, quant_desc_weight)

    def add_quantizers(
        self, inputs: QuantDescriptor | None = None, weights: QuantDescriptor | None = None
    ) -> None:
        """Give the layer new, uncalibrated quantizers, on these grids or on the default ones."""
        device = self.weight.device
        self.input_quantizer = TensorQuantizer(inputs or self.default_quant_desc_input, device)
        self.weight_quantizer = TensorQuantizer(weights or self.default_quant_desc_weight, device)
        self.init_switches(device, **dict.fromkeys(self.switches, 0))


class QuantLinear(QuantLayer, nn.Linear):  # type: ignore[misc]  # torch types bias as not None
    """A quantized `nn.Linear`, with two optional remedies for inputs that have outliers.

    With Q for rounding, and r for the largest magnitude in each row of x:

        plain:     y = Q(x) Q(W)' + b
        smoothed:  y = Q(x * s) Q(W / s)' + b   moves the range of a few channels into the weight
        dynamic:   y = Q(x / r) Q(W)' * r + b
    """

    switches = ("smoothed", "dynamic")
    calibrated_buffers = ("smoothing",)
    smoothed: bool
    dynamic: bool
    smoothing: torch.Tensor

    def add_quantizers(
        self, inputs: QuantDescriptor | None = None, weights: QuantDescriptor | None = None
    ) -> None:
        super().add_quantizers(inputs, weights)
        self.register_buffer("smoothing", self.weight.new_ones(self.weight.shape[1]))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x, weight = input, self.weight
        if self.smoothed:
            x, weight = x * self.smoothing, weight / self.smoothing
        weight = self.weight_quantizer(weight)
        if not self.dynamic:
            return F.linear(self.input_quantizer(x), weight, self.bias)
        rows = x.detach().abs().amax(-1, keepdim=True) + SMALLEST_SCALE
        y = F.linear(self.input_quantizer(x / rows), weight) * rows
        return y if self.bias is None else y + self.bias


class QuantConv(QuantLayer):
    """y = Q(conv(Q(x), Q(W)) + b). An integer convolution writes integers, so y is rounded too.

    `block_depth` says how many levels up the residual block is whose shortcut shares this layer's
    input quantizer, or is 0.
    """

    switches = ("block_depth",)
    block_depth: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: str | tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    padding_mode: Literal["zeros", "reflect", "replicate", "circular"]
    convolve: ClassVar[Callable[..., torch.Tensor]]

    def add_quantizers(
        self, inputs: QuantDescriptor | None = None, weights: QuantDescriptor | None = None
    ) -> None:
        super().add_quantizers(inputs, weights)
        grid = inputs or self.default_quant_desc_input
        self.output_quantizer = TensorQuantizer(grid, self.weight.device)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x, padding = input, self.padding
        if self.padding_mode != "zeros":
            x, padding = F.pad(x, self._margins(), self.padding_mode), (0,) * len(self.stride)
        x, weight = self.input_quantizer(x), self.weight_quantizer(self.weight)
        y = self.convolve(x, weight, self.bias, self.stride, padding, self.dilation, self.groups)
        return self.output_quantizer(y)

    def _margins(self) -> list[int]:
        if isinstance(self.padding, str):
            reach = zip(self.dilation, self.kernel_size, strict=True)
            totals = [step * (size - 1) * (self.padding == "same") for step, size in reach]
        else:
            totals = [2 * side for side in self.padding]
        return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]


class QuantConv1d(QuantConv, nn.Conv1d):
    """A quantized `nn.Conv1d`."""

    convolve = staticmethod(lambda *args: F.conv1d(*args))


class QuantConv2d(QuantConv, nn.Conv2d):
    """A quantized `nn.Conv2d`."""

    convolve = staticmethod(lambda *args: F.conv2d(*args))


class QuantConv3d(QuantConv, nn.Conv3d):
    """A quantized `nn.Conv3d`."""

    convolve = staticmethod(lambda *args: F.conv3d(*args))


def channel_axis(layer: nn.Module) -> int:
    """Return the axis, counted from the end, of the channels in a layer's input and output."""
    return -1 - len(getattr(layer, "stride", ()))


def smoothing_of(layer: QuantLayer) -> torch.Tensor | int:
    """Return what a layer multiplies its input by, and divides its weight by."""
    return layer.smoothing if isinstance(layer, QuantLinear) and layer.smoothed else 1
