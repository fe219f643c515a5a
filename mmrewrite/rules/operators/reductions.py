"""Reductions with default or kept axes, and of nothing or NaN, which ONNX leaves open."""

from __future__ import annotations

import math
from typing import Any

import torch

from mmrewrite.onnx.builder import Builder, Value, constant, maximum, where
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import (
    NAN,
    at_least_1d,
    aten,
    decomposition,
    is_float,
    known,
    may_be_empty,
    translation,
)


def _spoilt(x: Value, dim: Any, keepdim: bool, result: Value) -> Value:
    """A sum of magnitudes is NaN exactly if a term is, and costs less than IsNaN and a cast."""
    if not x.dtype.is_floating_point:
        return result
    return where(x.abs().sum(dim, keepdim).isnan(), NAN, result)


def extreme(g: Builder, x: Value, dim: int, largest: bool) -> tuple[Value, Value]:
    """The maximum or minimum and its first position, with the axis kept. A NaN wins."""
    x = x.to(torch.int32) if x.dtype is torch.bool else x
    index = g.op("ArgMax" if largest else "ArgMin", x, axis=dim, keepdims=True, dtype=torch.int64)
    if x.dtype.is_floating_point:
        first_nan = x.isnan().to(torch.uint8).argmax(dim, keepdim=True)
        index = where(x.gather(dim, first_nan).isnan(), first_nan, index)
    return _spoilt(x, dim, True, x.amax(dim, True) if largest else x.amin(dim, True)), index


def _has_no_axes(call: OperatorCall) -> bool:
    return not call.dim or not call.input.ndim


@translation("amax amin", when=_has_no_axes)
@translation("amax amin max.default min.default", "onnxruntime", when=is_float)
def extreme_value(g: Builder, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    reduce = x.amax if "max" in g.call.op.name() else x.amin
    return _spoilt(x, dim, keepdim, reduce(dim, keepdim))


@translation("max.dim min.dim", "onnxruntime", when=is_float)
def extreme_with_index(g: Builder, x: Value, dim: int, keepdim: bool) -> Any:
    found = extreme(g, at_least_1d(x), dim, "max" in g.call.op.name())
    return found if keepdim else [value.squeeze(dim) for value in found]


def _keeps_all_axes(call: OperatorCall) -> bool:
    return call.dim is None and call.keepdim


@translation("argmax argmin", when=_keeps_all_axes)
@translation("argmax argmin", "onnxruntime", when=is_float)
def extreme_index(g: Builder, x: Value, dim: int | None, keepdim: bool) -> Value:
    largest = "max" in g.call.op.name()
    if dim is None or not x.ndim:
        return extreme(g, x.flatten(), 0, largest)[1].reshape(*[1] * g.results[0].ndim)
    index = extreme(g, x, dim, largest)[1]
    return index if keepdim else index.squeeze(dim)


@translation("linalg_vector_norm", when=lambda call: _keeps_all_axes(call) or call.input.ndim == 0)
def norm_of_all(g: Builder, x: Value, order: float, *_: Any, **__: Any) -> Value:
    norm = g.stock(x.flatten().to(g.dtype), order, None, False)
    return norm.reshape(*[1] * g.results[0].ndim)


def _may_reduce_nothing(call: OperatorCall) -> bool:
    shape, dim = call.input.shape, call.arguments.get("dim", call.arguments.get("dims"))
    dims = [dim] if isinstance(dim, int) else dim or range(len(shape))
    return bool(shape) and not all(known(shape[d] > 0) for d in dims)


@translation("any.default any.dim any.dims", when=_may_reduce_nothing)
def any_of_nothing(g: Builder, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    """Stock takes a maximum. That of nothing is the lowest integer, which reads as true."""
    return x.any(dim, keepdim)


@decomposition("_is_all_true")
def all_true(call: OperatorCall, x: torch.Tensor) -> torch.Tensor:
    """What `torch._check_tensor_all` asks. Like an `assert`, the check itself is left out."""
    return x.all()


def _changes_dtype(call: OperatorCall) -> bool:
    return call.dtype not in (None, call.input.dtype) or not call.input.ndim or call.dim is None


@translation("mean.dim", when=lambda call: _changes_dtype(call) and not _may_reduce_nothing(call))
def mean_in_dtype(g: Builder, x: Value, dim: Any, keepdim: bool, **_: Any) -> Value:
    """Stock converts after it has averaged, and needs the axes to be listed."""
    x = at_least_1d(x).to(g.dtype)
    return g.stock(x, x.axes(dim), keepdim and g.results[0].ndim > 0, op=aten.mean.dim)


@translation("mean.default mean.dim", when=_may_reduce_nothing)
def mean_of_nothing(g: Builder, x: Value, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    """It is NaN in PyTorch, and 0 in the runtimes."""
    return where(_count(x, dim) == 0, NAN, mean_in_dtype(g, x, dim, keepdim))


def _count(x: Value, dim: Any) -> Value:
    return constant(math.prod(x.size(d) for d in x.axes(dim)))


@translation("prims::var", when=_may_reduce_nothing)
def variance_of_nothing(g: Builder, x: Value, dims: Any, correction: Any = 1, **_: Any) -> Value:
    """Stock divides by the count less the correction even where that is negative."""
    x = x if x.dtype is torch.float64 else x.to(torch.float32)
    count = _count(x, dims).to(x.dtype)
    centred = x - x.sum(dims, keepdim=True) / count
    return (centred * centred).sum(dims) / maximum(count - (correction or 0), 0)


@translation(
    "logsumexp", when=may_be_empty, shapes=lambda x, dim, keepdim: x.exp().sum(dim, keepdim)
)
def log_sum_of_selection(g: Builder, x: Value, dim: Any, keepdim: bool) -> Value:
    """PyTorch's own tracing asks whether the tensor is empty, which only the data can say."""
    return g.stock(x.to(g.dtype), x.axes(dim), keepdim)


@decomposition("mse_loss", when=may_be_empty)
def squared_error_of_nothing(call: OperatorCall, x: Any, target: Any, reduction: int) -> Any:
    """Stock's translation has a mean of its own."""
    return (x - target).square().mean() if reduction == 1 else NotImplemented


@translation("prod.dim_int", when=lambda call: not is_float(call) or not call.input.ndim)
def product_in_dtype(g: Builder, x: Value, dim: int, keepdim: bool, **_: Any) -> Value:
    return x.to(g.dtype).prod(dim, keepdim)
