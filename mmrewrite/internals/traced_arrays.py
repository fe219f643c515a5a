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


def _inward(value: Any) -> Any:
    import torch._numpy

    if isinstance(value, TracedArray):
        return torch._numpy.ndarray(value.tensor)
    if isinstance(value, (np.ndarray, np.generic)):
        return torch._numpy.ndarray(torch.tensor(value))
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return torch._numpy.dtype(np.dtype(value).name)
    return value


def _outward(value: Any) -> Any:
    return TracedArray(value.tensor) if isinstance(value, torch._numpy.ndarray) else value


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return tree_map(_outward, function(*tree_map(_inward, args), **tree_map(_inward, kwargs)))


def _operator(name: str) -> Callable[..., Any]:
    return lambda array, *args: _call(getattr(_inward(array), name), *args)


for _name in _OPERATORS.split():
    setattr(TracedArray, f"__{_name}__", _operator(f"__{_name}__"))
