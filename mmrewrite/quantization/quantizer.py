"""Round a tensor to an integer grid, and come back to float.

y = (clamp(round(x / scale) + zero_point, low, high) - zero_point) * scale
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from mmrewrite.errors import ConfigError
from mmrewrite.quantization.state import Switched
from mmrewrite.torch_compat.fake_quantize import supply_shape_kernels

SMALLEST_SCALE = 1e-12

supply_shape_kernels()


@dataclass(frozen=True)
class QuantDescriptor:
    """Which grid a quantizer uses.

    A `symmetric` grid is int8 around zero, and the other is uint8 with a zero point. `axis` gives
    each slice along it a scale of its own. Seven bits are for weights: x86 processors without VNNI
    add pairs of uint8 * int8 products in 16 bits, which full-range weights overflow silently.
    A `narrow` symmetric grid leaves out -128, as ncnn does.
    """

    num_bits: int = 8
    axis: int | None = None
    symmetric: bool = False
    narrow: bool = False

    def __post_init__(self) -> None:
        if self.num_bits != 8 and (self.num_bits != 7 or not self.symmetric):
            raise ConfigError(f"num_bits is 8, or 7 with symmetric=True, not {self.num_bits!r}.")
        if self.narrow and not self.symmetric:
            raise ConfigError("A narrow grid is from -127 to 127, so it needs symmetric=True.")
        if self.axis is not None and self.axis < 0:
            raise ConfigError(f"A quantizer's axis counts from 0, so it can't be {self.axis}.")


class TensorQuantizer(Switched):
    """Simulates 8-bit rounding, and exports as QuantizeLinear then DequantizeLinear.

    It does nothing until it has a range, from `calibrate`, `set_range` or a checkpoint. Whatever
    is not a floating-point tensor passes through. The gradient is straight-through: one inside
    the range and zero outside.
    """

    switches = ("enabled", "calibrated", "num_bits", "symmetric", "axis", "narrow")
    calibrated_buffers = ("scale", "zero_point")
    enabled: bool
    calibrated: bool
    num_bits: int
    symmetric: bool
    axis: int  # -1 for one scale
    narrow: bool
    scale: torch.Tensor
    zero_point: torch.Tensor

    def __init__(self, quant_desc: QuantDescriptor | None = None, device: Any = None):
        super().__init__()
        grid = quant_desc or QuantDescriptor()
        self.register_buffer("scale", torch.ones((), dtype=torch.float32, device=device))
        self.register_buffer("zero_point", torch.zeros((), dtype=torch.int32, device=device))
        self.init_switches(
            device,
            enabled=True,
            calibrated=False,
            num_bits=grid.num_bits,
            symmetric=grid.symmetric,
            axis=-1 if grid.axis is None else grid.axis,
            narrow=grid.narrow,
        )

    @property
    def active(self) -> bool:
        """Whether it rounds: it is enabled, and has a range."""
        return bool(self.enabled and self.calibrated)

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest integer."""
        if not self.symmetric:
            return 0, 255
        return (-127 if self.narrow else -128, 127) if self.num_bits == 8 else (-63, 63)

    def set_range(self, low: torch.Tensor | float, high: torch.Tensor | float) -> None:
        """Spread the grid over `low` to `high`, widened to hold zero."""
        device = self.scale.device
        below = -torch.as_tensor(low, dtype=torch.float32, device=device).detach().clamp(max=0)
        above = torch.as_tensor(high, dtype=torch.float32, device=device).detach().clamp(min=0)
        span = torch.maximum(below, above) if self.symmetric else below + above
        if not span.isfinite().all():
            raise ConfigError(f"A quantizer's range must be finite, not {low} to {high}.")
        self.scale = (span.where(span > 0, 1.0) / self.limits[1]).clamp(min=SMALLEST_SCALE)
        self.zero_point = ((below / self.scale).round() * (not self.symmetric)).to(torch.int32)
        self.switch(calibrated=True)

    def enable(self) -> None:
        """Undo `disable`."""
        self.switch(enabled=True)

    def disable(self) -> None:
        """Pass values through unchanged, also after a later calibration."""
        self.switch(enabled=False)

    def forward(self, x: Any) -> Any:
        if not self.active or not is_float_tensor(x):
            return x
        single = x if x.dtype == torch.float32 else x.float()
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            y = self._as_operator(single)
        else:
            scale, zero_point = (
                self._along_axis(self.scale, x),
                self._along_axis(self.zero_point, x),
            )
            y = _Round.apply(single, scale.float(), zero_point.float(), *self.limits)
        return y if x.dtype == torch.float32 else y.to(x.dtype)

    def _as_operator(self, x: torch.Tensor) -> torch.Tensor:
        """Say the same with the operators that both ONNX exporters translate."""
        low, high = self.limits
        if low == -high:  # ONNX has no type with these limits, and fine-tuning moves weights
            limit = self._along_axis(self.scale, x) * high
            x, low, high = torch.maximum(torch.minimum(x, limit), -limit), -128, 127
        if self.axis < 0:
            return torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero_point, low, high)
        return torch.fake_quantize_per_channel_affine(
            x, self.scale, self.zero_point, self.axis, low, high
        )

    def _along_axis(self, values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return values if self.axis < 0 else values.reshape(-1, *[1] * (x.dim() - self.axis - 1))

    def extra_repr(self) -> str:
        if not self.active:
            return "off"
        grid = f"{'int' if self.symmetric else 'uint'}{self.num_bits}"
        return grid if self.axis < 0 else f"{grid}, axis={self.axis}"


def is_float_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


class _Round(torch.autograd.Function):
    """Divides, as QuantizeLinear does. Torch's own operator multiplies, and is far slower."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor, low: int, high: int
    ) -> torch.Tensor:
        steps = (x / scale).round_().add_(zero)
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward((steps >= low) & (steps <= high))
        return steps.clamp_(low, high).sub_(zero).mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient * ctx.saved_tensors[0], None, None, None, None
