"""Run an operator on quantized tensors so that a result close to a tie may round the other way."""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite.torch_compat.quantized import with_scale
from mmrewrite.torch_compat.watching import Call

_AVERAGES = ("avg_pool", "mean", "upsample_bilinear")
_SUMMING = 4  # a sum's error goes by its terms, which are larger than most results


def run_disturbed(call: Call, error: float, generator: torch.Generator) -> Any:
    """`error` is relative, and comes before the rounding. What only moves values stays exact."""
    x = call.tensors[0]
    is_affine = x.is_quantized and x.qscheme() is torch.per_tensor_affine
    if not (is_affine or call.name == "quantize_per_tensor") or call.writes:
        return call.run()
    if any(word in call.name for word in _AVERAGES):
        y = call.mapped(torch.dequantize).run()
        y = y * (1 + error * (torch.rand(y.shape, generator=generator) * 2 - 1))
        return torch.quantize_per_tensor(y, x.q_scale(), x.q_zero_point(), x.dtype)
    named = call.named
    name = next((n for n in ("output_scale", "Y_scale_i", "scale") if n in named), None)
    if name is None or not isinstance(scale := named[name], float):
        return call.run()
    factor = 1 + _SUMMING * error * (float(torch.rand((), generator=generator)) * 2 - 1)
    return with_scale(call.with_arguments(**{name: scale * factor}).run(), scale)
