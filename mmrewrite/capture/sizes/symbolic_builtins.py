"""What a global such as `len`, `math` or `np` is replaced with, so that numbers stay symbolic.

A shadow acts as the original on anything that isn't being traced.
"""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable, Collection
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.types import py_sym_types

from mmrewrite.capture.sizes import symbolic_math, symbolic_numpy, traced_arrays
from mmrewrite.torch_compat.fake_kernels import is_traced

Function = Callable[..., Any]


def _len(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return item.shape[0] if item.ndim else len(item)
    own = getattr(type(item), "__len__", None)  # may give the size of a tensor that it holds
    return own(item) if isinstance(own, FunctionType) else len(item)


class _Conversion(type):
    """Passes for `int` or `float`, and leaves a symbolic number symbolic."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        number: Any = args[0] if len(args) == 1 else None
        number = number.tensor if isinstance(number, traced_arrays.TracedArray) else number
        number = number.item() if torch.is_tensor(number) and is_traced(number) else number
        if isinstance(number, py_sym_types):
            number = symbolic_math.as_number(number)
            return torch.sym_int(number) if cls.__base__ is int else torch.sym_float(number)
        return cls.__mro__[1](*args, **kwargs)

    def __instancecheck__(cls, item: Any) -> bool:
        return isinstance(item, cls.__mro__[1])

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.__mro__[1])

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


def is_shadow_of(value: Any, kind: type) -> bool:
    """Whether `value` is the symbolic replacement of `int` or `float`, given as `kind`."""
    return isinstance(value, _Conversion) and value.__base__ is kind


class _Shadow:
    """Stands for a function of `math` or NumPy, and runs `traced` on symbolic arguments."""

    def __init__(self, plain: Any, traced: Function):
        self._plain, self._traced = plain, traced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = tuple(list(a) if self._plain is math.fsum else a for a in args)  # maybe a generator
        is_symbolic = is_traced(traced_arrays.unwrapped((args, kwargs)))
        return (self._traced if is_symbolic else self._plain)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)


class _Grid:
    """Stands for `np.mgrid` or `np.ogrid`."""

    def __init__(self, plain: Any):
        self._plain = plain

    def __getitem__(self, index: Any) -> Any:
        spans = index if isinstance(index, tuple) else (index,)
        if not is_traced([(span.start, span.stop, span.step) for span in spans]):
            return self._plain[index]
        return traced_arrays.grid(self._plain is np.ogrid, index)


class _Module:
    """Stands for `math` or NumPy, with a shadow in place of each function that has one."""

    def __init__(self, module: ModuleType):
        self._module = module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return _shadow_of_member(value) or value


def _shadow_of_member(value: Any) -> Any:
    if value is np.mgrid or value is np.ogrid:
        return _Grid(value)
    if not isinstance(value, _FUNCTION_TYPES) or value is np.isscalar:
        return None
    name = value.__name__
    if name in symbolic_math.FUNCTIONS and value is vars(math)[name]:
        return _Shadow(value, symbolic_math.FUNCTIONS[name])
    if name in vars(np) and value is vars(np)[name]:
        return _Shadow(value, functools.partial(symbolic_numpy.call, value))
    return None


_FUNCTION_TYPES = (FunctionType, BuiltinFunctionType, np.ufunc, type(np.sum))
_BUILTINS = {id(len): _len, **{id(t): _Conversion(t.__name__, (t,), {}) for t in (int, float)}}


def shadow_of(value: Any, used: Collection[str]) -> Any:
    """Return a shadow for a global's `value`, or None. The code uses the names in `used`."""
    if value is math or value is np:
        is_needed = any(_shadow_of_member(vars(value).get(name)) for name in used)
        return _Module(value) if is_needed else None
    return _BUILTINS.get(id(value)) or _shadow_of_member(value)


def is_builtin(value: object, name: str) -> bool:
    """Whether a global's `value` is the builtin of that name, or our shadow for it."""
    builtin = getattr(builtins, name)
    return value is builtin or value is _BUILTINS.get(id(builtin), builtin)
