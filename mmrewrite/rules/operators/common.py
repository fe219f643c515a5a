"""The decorators and conditions that the families share."""

from __future__ import annotations

import functools
from typing import Any

import torch

from mmrewrite.onnx.builder import Size, Value, arange, constant, where
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rewriters.operators import OPERATOR_REWRITERS

# These serve ONNX, and any other backend that lacks the kernel.
translation = functools.partial(OPERATOR_REWRITERS.register_translation, fallback=True)
decomposition = functools.partial(OPERATOR_REWRITERS.register_decomposition, fallback=True)
# These serve only the latter, for calls that ONNX has an operator for.
translation_elsewhere = functools.partial(translation, ir="program")
decomposition_elsewhere = functools.partial(decomposition, ir="program")
capture = OPERATOR_REWRITERS.register_capture

aten = torch.ops.aten
INF, NAN = float("inf"), float("nan")


def known(condition: Any) -> bool:
    """Whether a condition on sizes holds at every size. This adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return bool(statically_known_true(condition))


def static(*sizes: Any) -> bool:
    """Whether all the sizes are plain ints, and so the same at every call of the file."""
    return all(isinstance(size, int) for size in sizes)


def same_shape(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.ndim == b.ndim and all(known(m == n) for m, n in zip(a.shape, b.shape, strict=True))


def is_float(call: OperatorCall) -> bool:
    return bool(call.input.is_floating_point())


def is_dynamic(call: OperatorCall) -> bool:
    """Whether any tensor among the arguments has a dynamic size."""
    tensors = (value for value in call.arguments.values() if isinstance(value, torch.Tensor))
    return not all(static(*tensor.shape) for tensor in tensors)


def may_be_empty(call: OperatorCall) -> bool:
    return not all(known(size > 0) for size in call.input.shape)


def at_least_1d(x: Value) -> Value:
    """Give a scalar the axis that torch lets it have. A result is made a scalar again."""
    return x if x.ndim else x.unsqueeze(0)


def positions(x: Value, dim: int) -> Value:
    """0, 1, 2, ... along `dim`, ready to broadcast against `x`."""
    return along(arange(x.size(dim)), dim, x.ndim)


def along(vector: Value, dim: int, ndim: int) -> Value:
    """Shape a vector to broadcast along axis `dim` of a tensor with `ndim` axes."""
    for _ in range(ndim - 1 - dim % ndim):
        vector = vector.unsqueeze(-1)
    return vector


def bit_length(n: Size) -> Size:
    """How many halvings bring `n` to zero."""
    if isinstance(n, int):
        return n.bit_length()
    return (constant([2**k for k in range(31)]) <= n).long().sum() + (n >= 2**31).long() * 32


def clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    """Clamp, and keep NaN whatever the runtime's Min and Max do with it."""
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def per_axis(values: Any, count: int) -> list[Any]:
    """torch repeats a lone kernel size, stride or padding for each axis."""
    values = list(values) if isinstance(values, (list, tuple)) else [values]
    return values * count if len(values) == 1 else values
