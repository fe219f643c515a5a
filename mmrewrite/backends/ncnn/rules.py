"""Write a quantizer with layers that ncnn has."""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite.quantization.quantizer import TensorQuantizer
from mmrewrite.rewriters.functions import FUNCTION_REWRITERS


@FUNCTION_REWRITERS.register_rewriter(
    "mmrewrite.quantization.quantizer.TensorQuantizer._as_operator", backend="ncnn"
)
def round_in_float(rewriter: Any, quantizer: TensorQuantizer, x: torch.Tensor) -> torch.Tensor:
    """y = clamp(round(x / scale), low, high) * scale, which `int8.py` fuses into the next layer."""
    scale, zero = quantizer.scale, quantizer.zero_point
    if quantizer.axis >= 0:
        shape = [-1] + [1] * (x.dim() - quantizer.axis - 1)
        scale, zero = scale.reshape(shape), zero.reshape(shape)
    steps = (x / scale).round()
    if quantizer.symmetric:
        return steps.clamp(*quantizer.limits) * scale
    return ((steps + zero.float()).clamp(*quantizer.limits) - zero.float()) * scale
