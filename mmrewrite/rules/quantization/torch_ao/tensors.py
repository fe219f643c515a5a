"""The stand-in for a quantized tensor, and the operators of torch's own that take one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from mmrewrite.capture.sizes.derived_sizes import untraced
from mmrewrite.torch_compat.quantized import operator_name

Function = Callable[..., Any]

_STORED_AS = {torch.quint8: torch.uint8, torch.qint8: torch.int8}
_QUERIES = {"size", "dim", "numel", "ndimension", "is_contiguous", "stride"}
# These move or select values, which therefore stay on their grid.
_MOVES = {
    "__getitem__", "channel_shuffle", "chunk", "clone", "constant_pad_nd", "contiguous", "cpu",
    "detach", "expand", "flatten", "flip", "index_select", "max", "max_pool1d", "max_pool2d",
    "max_pool3d", "min", "movedim", "narrow", "pad", "permute", "pixel_shuffle",
    "pixel_unshuffle", "reflection_pad1d", "reflection_pad2d", "repeat", "reshape", "select",
    "slice", "split", "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unflatten",
    "unsqueeze", "view", "view_as", "dropout", "dropout1d", "dropout2d", "dropout3d",
    "feature_dropout", "cat", "concat", "stack", "upsample_nearest1d", "upsample_nearest2d",
    "upsample_nearest3d",
}  # fmt: skip
# Their results are often half way between two steps, so they are computed in steps, exactly.
AVERAGES = {
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "avg_pool1d",
    "avg_pool2d", "avg_pool3d", "interpolate", "mean", "upsample_bilinear2d",
}  # fmt: skip
# The kernel chooses the grid of the result, from the arguments alone.
_POINTWISE = {
    "clamp", "gelu", "hardsigmoid", "hardtanh", "leaky_relu", "relu", "relu6", "sigmoid", "tanh",
}  # fmt: skip


class Grid(NamedTuple):
    """The values `(q - zero) * scale`, for each integer `q` from `low` to `high`."""

    scale: float
    zero: int
    low: int
    high: int
    dtype: torch.dtype

    @classmethod
    def of(cls, scale: float, zero: int, dtype: torch.dtype) -> Grid:
        """Return the grid of a quantized dtype."""
        if dtype not in _STORED_AS:
            refuse(f"a tensor of {dtype}")
        limits = torch.iinfo(_STORED_AS[dtype])
        return cls(float(scale), int(zero), limits.min, limits.max, _STORED_AS[dtype])

    def quantize(self, x: Tensor) -> Quantized:
        """Round to the grid."""
        return Quantized(torch.ops.quantized_decomposed.quantize_per_tensor(x, *self), self)

    def dequantize(self, integers: Tensor) -> Tensor:
        """Return the values that integers stand for."""
        return torch.ops.quantized_decomposed.dequantize_per_tensor(integers, *self)  # type: ignore[no-any-return]


class Quantized:
    """Answers as a tensor that is quantized with one scale would."""

    is_quantized, is_nested, is_sparse, requires_grad = True, False, False, False

    def __init__(self, integers: Tensor, grid: Grid):
        self.integers, self.grid = integers, grid

    @property
    def dtype(self) -> torch.dtype:
        return next(ours for ours, stored in _STORED_AS.items() if stored is self.grid.dtype)

    def dequantize(self) -> Tensor:
        return self.grid.dequantize(self.integers)

    def int_repr(self) -> Tensor:
        return self.integers

    def q_scale(self) -> float:
        return self.grid.scale

    def q_zero_point(self) -> int:
        return self.grid.zero

    def __getitem__(self, index: object) -> Any:
        return apply(Tensor.__getitem__, self, index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _QUERIES or name in ("shape", "ndim", "device", "is_cuda", "layout"):
            return getattr(self.integers, name)
        return functools.partial(apply, getattr(Tensor, name), self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return apply(func, *args, **(kwargs or {}))


def apply(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call one of torch's functions, on the first of whose tensors the result's grid depends."""
    name, given = operator_name(function), list[Quantized]()
    map_aggregate((args, kwargs), lambda x: given.append(x) if isinstance(x, Quantized) else x)
    first, plain = given[0], name if name.endswith("__") else name.removesuffix("_")
    if name in ("dequantize", "int_repr", "q_scale", "q_zero_point"):
        return getattr(first, name)()
    if name in _QUERIES:
        return function(first.integers, *args[1:], **kwargs)
    if plain in _POINTWISE:
        grid = grid_after(function, first, *args[1:], **kwargs)
    elif plain in _MOVES or plain in AVERAGES:
        grid = first.grid
    else:
        refuse(f"{name} on a quantized tensor")
    unit: dict[str, Any] = {"scale": 1.0} if plain in AVERAGES else {}

    def as_float(x: Any) -> Any:
        return x.grid._replace(**unit).dequantize(x.integers) if isinstance(x, Quantized) else x

    def rounded(y: Any) -> Any:
        if not (isinstance(y, Tensor) and y.is_floating_point()):
            return y
        return Quantized(grid._replace(**unit).quantize(y).integers, grid)

    in_place = name != plain or kwargs.get("inplace")
    floats: Any = map_aggregate((args, kwargs), as_float)
    result = function(*floats[0], **floats[1])
    if isinstance(result, (tuple, list)):
        return type(result)([rounded(each) for each in result])
    return overwrite(first, rounded(result)) if in_place else rounded(result)


def overwrite(x: Quantized, result: Quantized) -> Quantized:
    """Give `x` the values of `result`, as an operator does that works in place."""
    x.integers, x.grid = result.integers, result.grid
    return x


def grid_after(function: Function, x: Quantized, /, *args: Any, **kwargs: Any) -> Grid:
    """Ask a pointwise kernel for the grid of its result, by running it on one element."""
    with untraced():
        sample = torch.quantize_per_tensor(torch.zeros(1), x.grid.scale, x.grid.zero, x.dtype)
        result = function(sample, *args, **kwargs)
        return Grid.of(result.q_scale(), result.q_zero_point(), result.dtype)


def refuse(what: str) -> NoReturn:
    """Stop the capture at something quantized that has no float form here."""
    raise NotImplementedError(
        f"{what} can't be exported. Leave this layer in float, with qconfig = None, and quantize "
        "the model again"
    )
