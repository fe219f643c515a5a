"""A tensor in the ONNX graph under construction, with the methods of a torch tensor."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch

CURRENT: ContextVar[Any] = ContextVar("mmrewrite_onnx_builder")

Size = Any  # an int where it is known at export, and otherwise a 0-d int64 Value
Dims = int | Sequence[int] | None

_END = 2**63 - 1


def emit(op_type: str, *inputs: Any, **options: Any) -> Any:
    """Add a node to the translation under way, as `Builder.op` does."""
    return CURRENT.get().op(op_type, *inputs, **options)


def constant(data: Any, dtype: torch.dtype | None = None) -> Value:
    """Return numbers, a tensor or a value as a value. A Python float is a float64 by default."""
    value: Value = data if isinstance(data, Value) else CURRENT.get().constant(data, dtype)
    return value.to(dtype or value.dtype)


def sizes(items: Sequence[Size]) -> Value:
    """Join sizes into the vector that ONNX takes for a shape."""
    if not any(isinstance(item, Value) for item in items):
        return constant(list(items), torch.int64)
    parts = [i.unsqueeze(0) if isinstance(i, Value) else constant([i]) for i in items]
    parts = [part.to(torch.int64) for part in parts]
    return emit("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]


def promote(*operands: Any) -> list[Value]:
    """Bring values and numbers to one dtype. A number widens only a lower kind of value."""
    dtypes = [x.dtype for x in operands if isinstance(x, Value)]
    dtype = functools.reduce(torch.promote_types, dtypes or [torch.bool])
    if not dtype.is_floating_point and any(isinstance(x, float) for x in operands):
        dtype = torch.float64
    elif dtype is torch.bool and any(type(x) is int for x in operands):
        dtype = torch.int64
    return [constant(x, dtype) for x in operands]


def broadcast(op_type: str, *operands: Any, **options: Any) -> Value:
    """Add an elementwise node on values and numbers, in their common dtype."""
    values = promote(*operands)
    return emit(op_type, *values, ndim=max(value.ndim for value in values), **options)


def _unary(op_type: str, **options: Any) -> Any:
    return lambda x: emit(op_type, x, **options).shaped(x.dims)


def _binary(op_type: str, **options: Any) -> tuple[Any, Any]:
    return (
        lambda a, b: broadcast(op_type, a, b, **options),
        lambda a, b: broadcast(op_type, b, a, **options),
    )


def _bitwise(name: str) -> Any:
    def apply(a: Value, b: Any) -> Value:
        a, b = promote(a, b)
        return broadcast(name if a.dtype is torch.bool else f"Bitwise{name}", a, b)

    return apply


def _reduction(op_type: str) -> Any:
    def reduce(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        axes = x.axes(dim)
        if not axes:
            return x
        ndim = x.ndim if keepdim else x.ndim - len(axes)
        return emit(op_type, x, sizes(axes), keepdims=keepdim, ndim=ndim)

    return reduce


class Value:
    """A tensor in the ONNX graph. Its operators and methods add nodes, and do what torch's do.

    `dtype` and `ndim` are always known. `dims` holds each size if it is static, and else None.
    """

    is_complex = False  # true of an argument whose last axis holds a real and an imaginary part

    def __init__(self, onnx: Any, dtype: torch.dtype, dims: Sequence[int | None]):
        self.onnx, self.dtype, self.dims = onnx, dtype, tuple(dims)

    def __bool__(self) -> bool:
        raise TypeError("A Value is unknown at export, so it can't decide an if. Use where().")

    __add__, __radd__ = _binary("Add")
    __sub__, __rsub__ = _binary("Sub")
    __mul__, __rmul__ = _binary("Mul")
    __truediv__, __rtruediv__ = _binary("Div")  # between integers it rounds towards zero
    __mod__, __rmod__ = _binary("Mod")  # for integers only
    __pow__, __rpow__ = _binary("Pow")
    __matmul__ = _binary("MatMul")[0]  # for matrices and batches of them only
    __lt__, __gt__ = _binary("Less", dtype=torch.bool)
    __le__, __ge__ = _binary("LessOrEqual", dtype=torch.bool)
    __eq__ = _binary("Equal", dtype=torch.bool)[0]
    __and__ = __rand__ = _bitwise("And")
    __or__ = __ror__ = _bitwise("Or")
    __xor__ = __rxor__ = _bitwise("Xor")
    __neg__, abs, sign, sqrt = map(_unary, ("Neg", "Abs", "Sign", "Sqrt"))
    exp, log, sin, cos, tanh = map(_unary, ("Exp", "Log", "Sin", "Cos", "Tanh"))
    floor, ceil, round = map(_unary, ("Floor", "Ceil", "Round"))
    sum, prod, amax, amin = map(_reduction, ("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"))

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __invert__(self) -> Value:
        return _unary("Not" if self.dtype is torch.bool else "BitwiseNot")(self)

    def __floordiv__(self, other: Any) -> Value:
        return (self - self % other) / other

    def __rfloordiv__(self, other: Any) -> Value:
        return (other - other % self) / self

    def isnan(self) -> Value:
        return self != self

    def isinf(self) -> Value:
        return self.abs() == float("inf")

    def any(self, dim: Dims = None, keepdim: bool = False) -> Value:
        return self.to(torch.bool).to(torch.int32).amax(dim, keepdim) > 0

    def all(self, dim: Dims = None, keepdim: bool = False) -> Value:
        return ~(~self.to(torch.bool)).any(dim, keepdim)

    def argmax(self, dim: int, keepdim: bool = False) -> Value:
        """Return the index of the first of the largest elements along `dim`."""
        x = self.to(torch.int32) if self.dtype is torch.bool else self
        ndim = self.ndim - (not keepdim)
        return emit("ArgMax", x, axis=dim, keepdims=keepdim, dtype=torch.int64, ndim=ndim)

    def cumsum(self, dim: int) -> Value:
        return emit("CumSum", self, constant(dim)).shaped(self.dims)

    def to(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else _unary("Cast", to=dtype, dtype=dtype)(self)

    def long(self) -> Value:
        return self.to(torch.int64)

    def double(self) -> Value:
        return self.to(torch.float64)

    # Sizes

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def shape(self) -> list[Size]:
        """Each axis's `size`."""
        return [self.size(dim) for dim in range(self.ndim)]

    def size(self, dim: int) -> Size:
        """Return an int if the size is static, and otherwise a 0-d int64 value."""
        if self.dims[dim] is not None:
            return self.dims[dim]
        dim %= self.ndim
        return emit("Shape", self, start=dim, end=dim + 1, dtype=torch.int64, ndim=1).squeeze(0)

    def numel(self) -> Size:
        return product(self.shape)

    def axes(self, dim: Dims) -> list[int]:
        """Count `dim` from the front. None and [] mean every axis; a scalar has none."""
        dims = [dim] if isinstance(dim, int) else dim or range(self.ndim)
        return [d % self.ndim for d in dims] if self.ndim else []

    def shaped(self, dims: Sequence[Size]) -> Value:
        """Record this value's sizes, as far as they are static."""
        self.dims = tuple(size if isinstance(size, int) and size >= 0 else None for size in dims)
        return self

    def _with(self, dim: int, *replacement: Size) -> list[Size]:
        dim %= self.ndim
        return [*self.dims[:dim], *replacement, *self.dims[dim + 1 :]]

    # Layout

    def reshape(self, *shape: Size) -> Value:
        """As in torch, with each size an int or a 0-d value. No sizes make a scalar."""
        return emit("Reshape", self, sizes(shape), allowzero=1).shaped(shape)

    def flatten(self, start: int = 0, end: int = -1) -> Value:
        if self.ndim == 0:
            return self.unsqueeze(0)
        shape, start, end = self.shape, start % self.ndim, end % self.ndim + 1
        merged = [*shape[:start], product(shape[start:end]), *shape[end:]]
        return self if end == start + 1 else self.reshape(*merged)

    def expand(self, *shape: Size) -> Value:
        """Broadcast against `shape`: where that has a 1, the value's own size stays."""
        return emit("Expand", self, sizes(shape), ndim=max(self.ndim, len(shape)))

    def expand_as(self, other: Value) -> Value:
        shape = emit("Shape", other, dtype=torch.int64, ndim=1)
        return emit("Expand", self, shape, ndim=max(self.ndim, other.ndim))

    def unsqueeze(self, dim: int) -> Value:
        dim %= self.ndim + 1
        dims = (*self.dims[:dim], 1, *self.dims[dim:])
        return emit("Unsqueeze", self, sizes([dim])).shaped(dims)

    def squeeze(self, dim: int) -> Value:
        return emit("Squeeze", self, sizes([dim])).shaped(self._with(dim))

    def permute(self, *order: int) -> Value:
        if list(order) == list(range(self.ndim)):
            return self
        return emit("Transpose", self, perm=list(order)).shaped([self.dims[d] for d in order])

    def movedim(self, source: int, destination: int) -> Value:
        order = list(range(self.ndim))
        order.insert(destination % self.ndim, order.pop(source))
        return self.permute(*order)

    @property
    def mT(self) -> Value:
        return self.movedim(-1, -2)

    def slice(self, dim: int, start: Size = 0, stop: Size = _END, step: Size = 1) -> Value:
        """Return `x[..., start:stop:step, ...]` along `dim`. The bounds may be values."""
        bounds = (sizes([bound]) for bound in (start, stop, dim, step))
        return emit("Slice", self, *bounds).shaped(self._with(dim, None))

    def flip(self, dim: int) -> Value:
        return self.slice(dim, -1, -_END, -1).shaped(self.dims)

    def pad(self, dim: int, before: Size, after: Size, fill: Any = 0) -> Value:
        """Add elements equal to `fill` at the two ends of `dim`."""
        amounts = [0] * (2 * self.ndim)
        amounts[dim % self.ndim], amounts[dim % self.ndim + self.ndim] = before, after
        padded = emit("Pad", self, sizes(amounts), constant(fill, self.dtype))
        return padded.shaped(self._with(dim, None))

    # Indexing

    def take(self, dim: int, index: Any) -> Value:
        """`x[..., index, ...]` along `dim`, for an index of any rank."""
        index = constant(index, torch.int64)
        return emit("Gather", self, index, axis=dim).shaped(self._with(dim, *index.dims))

    def gather(self, dim: int, index: Value) -> Value:
        return emit("GatherElements", self, index, axis=dim).shaped(index.dims)

    def scatter(self, dim: int, index: Value, source: Any, reduce: str = "none") -> Value:
        """Write `source` at `index`, or combine it by `reduce`: "add", "mul", "max" or "min"."""
        source = constant(source, self.dtype)
        source = source if source.ndim else source.expand_as(index)
        scattered = emit("ScatterElements", self, index, source, axis=dim, reduction=reduce)
        return scattered.shaped(self.dims)

    def nonzero(self) -> Value:
        """The positions of the true elements, one row for each axis."""
        found = emit("NonZero", self.to(torch.bool), dtype=torch.int64)
        return found.shaped([self.ndim, None])


def product(items: Sequence[Size]) -> Size:
    return functools.reduce(operator.mul, items) if items else 1
