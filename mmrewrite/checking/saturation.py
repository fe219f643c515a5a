"""Notice that one of torch's integer kernels has saturated, so that its result is not the model's.

Without VNNI, x86 adds pairs of uint8 * int8 products in 16 bits. A qconfig for it calibrates
activations to 7 bits, but an input beyond the calibrated range still reaches 255.
"""

from __future__ import annotations

import torch

from mmrewrite.rules.quantization.torch_ao.layers import OPERATORS, Packed, stand_in
from mmrewrite.torch_compat.quantized import is_packed, operator_name
from mmrewrite.torch_compat.watching import Call


def has_saturated(call: Call, result: torch.Tensor) -> bool:
    """Whether the operands were large enough for that, and exact sums give another result."""
    name, packed = operator_name(call.operator), list(filter(is_packed, call.args))
    if name not in OPERATORS or not packed or not result.is_quantized:
        return False
    largest = int(call.args[0].int_repr().max()) * int(
        Packed(packed[0]).weight.integers.int().abs().max()
    )
    if 2 * largest <= torch.iinfo(torch.int16).max:
        return False
    exact = OPERATORS[name](*map(stand_in, call.args))
    return not torch.equal(exact.integers, result.int_repr())
