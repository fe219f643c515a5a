"""An array that NumPy's functions hand back to torch's own implementation of NumPy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

_OPERATORS = (
    "add sub mul truediv floordiv mod pow matmul and or xor radd rsub rmul rtruediv rfloordiv "
    "rmod rpow rmatmul iadd isub imul itruediv neg abs invert lt le gt ge eq ne getitem setitem len"
)


class TracedArray:
    """Acts as a NumPy array, and computes on a traced tensor."""

    def __init__(self, tensor: torch.Tensor):
        self.tensor = tensor

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "dtype":
            return np.dtype(str(self.tensor.dtype).removeprefix("torch."))
        found = getattr(_inward(self), name)
        return functools.partial(_call, found) if callable(found) else _outward(found)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("This NumPy call needs the array's values, which tracing doesn't have.")

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _call(_counterpart(f"numpy.{name}"), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call(_counterpart(f"{function.__module__}.{function.__name__}"), *args, **kwargs)

    def __bool__(self) -> bool:
        return bool(self.tensor)


def _counterpart(name: str) -> Any:
    import torch._numpy

    try:
        return functools.reduce(getattr, name.split(".")[1:], torch._numpy)
    except AttributeError:
        raise TypeError(f"{name} has no counterpart in torch.") from None


def _plain_type(value: Any) -> Any:
    """A shadow of `int` or `float` equals it."""
    return next((t for t in (int, float) if isinstance(value, type) and value == t), value)


def _inward(value: Any) -> Any:
    import torch._numpy

    if isinstance(value, TracedArray):
        return torch._numpy.ndarray(value.tensor)
    if isinstance(value, (np.ndarray, np.generic)):
        return torch._numpy.ndarray(torch.tensor(value))
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return torch._numpy.dtype(np.dtype(value).name)
    return _plain_type(value)


def _outward(value: Any) -> Any:
    return TracedArray(value.tensor) if isinstance(value, torch._numpy.ndarray) else value


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return tree_map(_outward, function(*tree_map(_inward, args), **tree_map(_inward, kwargs)))


def unwrapped(value: Any) -> Any:
    """Return a nested value with a tensor in place of each `TracedArray`."""
    return tree_map(lambda item: item.tensor if isinstance(item, TracedArray) else item, value)


def _dtype(dtype: Any) -> Any:
    return getattr(torch, np.dtype(_plain_type(dtype)).name)


def _array(data: Any, dtype: Any = None, *, copy: bool | None = True) -> TracedArray:
    data = unwrapped(data)
    if isinstance(data, (list, tuple)):
        tensor = torch.stack([_array(item, dtype).tensor for item in data])
    elif isinstance(data, (torch.Tensor, np.ndarray, np.generic)):
        tensor = data if isinstance(data, torch.Tensor) else torch.tensor(data)
    else:
        kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(data))
        tensor = torch.scalar_tensor(data, dtype=_dtype(kind or type(data)))
    return TracedArray(tensor.to(tensor.dtype if dtype is None else _dtype(dtype), copy=bool(copy)))


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> TracedArray:
    shape = shape if isinstance(shape, (list, tuple)) else [shape]
    return TracedArray(_array(fill_value, dtype).tensor.expand(shape).contiguous())


def _arange(*bounds: Any, dtype: Any = None) -> TracedArray:
    bounds = tuple(n.item() if hasattr(n, "item") else n for n in unwrapped(bounds))
    kind = int if all(isinstance(n, (int, torch.SymInt)) for n in bounds) else float
    return _array(torch.arange(*bounds, dtype=_dtype(kind)), dtype, copy=False)


def _linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None
) -> Any:
    position, spans = torch.arange(num), num - 1 if endpoint else num
    step = (stop - start) / torch.scalar_tensor(spans, dtype=torch.float64).clamp(min=1)
    steps = (position * step + start).masked_fill((position == spans) & (position > 0), stop)
    is_whole = not _dtype(dtype).is_floating_point
    return _array(steps.floor() if is_whole else steps, dtype)


def _diagonals(relation: Callable[..., Any]) -> Callable[..., TracedArray]:
    def make(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> TracedArray:
        above = torch.arange(N if M is None else M) - torch.arange(N).unsqueeze(1)
        return _array(relation(above, k), dtype)

    return make


# NumPy's functions that make an array from sizes or a tensor, and so never ask a TracedArray.
FACTORIES: dict[str, Callable[..., TracedArray]] = {
    "array": _array,
    "asarray": functools.partial(_array, copy=False),
    "arange": _arange,
    "linspace": _linspace,
    "full": _full,
    "ones": lambda shape, dtype=float: _full(shape, 1.0, dtype),
    **dict.fromkeys(("zeros", "empty"), lambda shape, dtype=float: _full(shape, 0.0, dtype)),
    "eye": _diagonals(torch.eq),
    "tri": _diagonals(torch.le),
}


def _operator(name: str) -> Callable[..., Any]:
    return lambda array, *args: _call(getattr(_inward(array), name), *args)


for _name in _OPERATORS.split():
    setattr(TracedArray, f"__{_name}__", _operator(f"__{_name}__"))
