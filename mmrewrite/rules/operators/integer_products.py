"""Products of 8-bit matrices, summed exactly in int32."""

from __future__ import annotations

import torch

from mmrewrite.onnx.builder import Builder, Value, constant
from mmrewrite.rules.operators.common import translation


def _unsigned(x: Value) -> tuple[Value, Value]:
    """Return the same numbers as uint8, and their zero point."""
    if x.dtype is torch.uint8:
        return x, constant(0, torch.uint8)
    return (x.to(torch.int32) + 128).to(torch.uint8), constant(128, torch.uint8)


@translation("_int_mm")
def integer_matmul(g: Builder, a: Value, b: Value) -> Value:
    """a b = ((a + 128) - 128) ((b + 128) - 128).

    On x86, ONNX Runtime's int8 x int8 is slow, and its uint8 x int8 saturates without VNNI.
    """
    (a, a_zero), (b, b_zero) = _unsigned(a), _unsigned(b)
    return g.op("MatMulInteger", a, b, a_zero, b_zero, dtype=torch.int32, ndim=2)
