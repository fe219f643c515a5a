"""The ONNX operators that translations use, in torch. Each takes the inputs and the attributes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Sizes = Sequence[Any]  # ints, some of which may be symbolic

# From this place on, an operator's inputs are given as Python numbers and lists.
FIRST_NUMBER = {
    **dict.fromkeys(("CumSum", "Expand", "Pad", "Reshape", "Slice", "Squeeze", "TopK"), 1),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Trilu", "Unsqueeze"), 1),
    "Range": 0,
}
_REDUCTIONS = {"mul": "prod", "max": "amax", "min": "amin"}


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _product(x: Tensor, axes: Sizes, keepdims: bool) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, bool(keepdims), dtype=x.dtype)
    return x


def _expand(x: Tensor, shape: Sizes) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape))


def _slice(x: Tensor, *bounds: Sizes) -> Tensor:
    (start,), (stop,), (axis,), (step,) = bounds
    if step > 0:
        return torch.ops.aten.slice.Tensor(x, axis, start, stop, step)
    return torch.ops.aten.slice.Tensor(x.flip(axis), axis, -1 - start, -1 - stop, -step)


def _pad(x: Tensor, amounts: Sizes, fill: Any) -> Tensor:
    pairs = list(zip(amounts[: x.ndim], amounts[x.ndim :], strict=True))
    return torch.constant_pad_nd(x, [n for pair in reversed(pairs) for n in pair], fill)


def _wrapped(index: Tensor, size: Any) -> Tensor:
    """ONNX counts a negative index from the end."""
    index = index.long()
    return torch.where(index < 0, index + size, index)


def _gather(x: Tensor, index: Any, axis: int) -> Tensor:
    if not isinstance(index, Tensor):
        return x.select(axis, index)
    axis %= x.ndim
    rows = x.index_select(axis, _wrapped(index, x.shape[axis]).reshape(index.numel()))
    return rows.reshape((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


def _scatter(x: Tensor, index: Tensor, source: Tensor, axis: int, reduction: str) -> Tensor:
    index = _wrapped(index, x.shape[axis])
    if reduction in _REDUCTIONS:
        return x.scatter_reduce(axis, index, source, _REDUCTIONS[reduction])
    return (x.scatter_add if reduction == "add" else x.scatter)(axis, index, source)


def _top(x: Tensor, k: Sizes, axis: int, largest: bool) -> list[Tensor]:
    """Of equal values ONNX takes the first, which `torch.topk` doesn't promise."""
    return [t.narrow(axis, 0, k[0]) for t in x.sort(dim=axis, descending=largest, stable=True)]


def _transform(x: Tensor, axis: int, inverse: bool = False, onesided: bool = False) -> Tensor:
    z = x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])
    transform = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(transform(z, dim=axis))


def _average_pool(x: Tensor, kernel_shape: Sizes, strides: Sizes) -> Any:
    return getattr(torch.nn.functional, f"avg_pool{x.ndim - 2}d")(x, kernel_shape, strides)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name.lower())
        for name in (
            *("Abs", "Add", "Atan", "Ceil", "Cos", "Erf", "Exp", "Floor", "Less", "Log", "MatMul"),
            *("Mul", "Neg", "Round", "Sigmoid", "Sign", "Sin", "Sqrt", "Sub", "Tanh", "Where"),
        )
    },
    "And": torch.logical_and,
    "ArgMax": lambda x, axis, keepdims: x.argmax(axis, bool(keepdims)),
    "AveragePool": _average_pool,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseNot": torch.bitwise_not,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Cast": lambda x, to: x.to(to),
    "Clip": torch.clamp,
    "Compress": lambda x, mask, axis: x.index_select(axis, mask.nonzero()[:, 0]),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "CumSum": lambda x, axis: x.cumsum(axis, dtype=x.dtype),
    "DFT": _transform,
    "Div": _divide,
    "Einsum": lambda *operands, equation: torch.einsum(equation, operands),
    "Equal": torch.eq,
    "Expand": _expand,
    "Gather": _gather,
    "GatherElements": lambda x, index, axis: x.gather(axis, _wrapped(index, x.shape[axis])),
    "Identity": lambda x: x,
    "LessOrEqual": torch.le,
    "Max": lambda *values: functools.reduce(torch.maximum, values),
    "Min": lambda *values: functools.reduce(torch.minimum, values),
    "Mod": lambda a, b, fmod=False: a.fmod(b) if fmod else a.remainder(b),
    "NonZero": lambda x: x.nonzero().mT,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Pad": _pad,
    "Pow": torch.pow,
    "Range": torch.arange,
    "ReduceMax": lambda x, axes, keepdims: x.amax(axes, bool(keepdims)),
    "ReduceMin": lambda x, axes, keepdims: x.amin(axes, bool(keepdims)),
    "ReduceProd": _product,
    "ReduceSum": lambda x, axes, keepdims: x.sum(axes, bool(keepdims), dtype=x.dtype),
    "Reshape": lambda x, shape, allowzero: x.reshape(shape),
    "ScatterElements": _scatter,
    "ScatterND": lambda x, index, source: x.index_put(index.unbind(-1), source),
    "Shape": lambda x, start=None, end=None: list(x.shape[start:end]),
    "Size": lambda x: math.prod(x.shape),
    "Slice": _slice,
    "Squeeze": lambda x, axes: x.squeeze(axes[0]),
    "TopK": _top,
    "Transpose": lambda x, perm: x.permute(perm),
    "Trilu": lambda x, diagonal, upper: x.triu(diagonal) if upper else x.tril(diagonal),
    "Unsqueeze": lambda x, axes: x.unsqueeze(axes[0]),
    "Xor": torch.logical_xor,
}
