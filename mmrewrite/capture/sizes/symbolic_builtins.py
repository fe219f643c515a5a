"""What a global such as `len`, `math` or `np` is replaced with, so that numbers stay symbolic.

A shadow acts as the original on anything that isn't being traced.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.types import py_sym_types

from mmrewrite.capture.sizes import symbolic_math, traced_arrays
from mmrewrite.torch_compat.fake_kernels import is_traced

Function = Callable[..., Any]


def _len(item: Any) -> Any:
    return item.shape[0] if isinstance(item, torch.Tensor) and item.ndim else len(item)


class _Conversion(type):
    """Passes for `int` or `float`, and leaves a symbolic number symbolic."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        number: Any = args[0] if len(args) == 1 else None
        number = number.tensor if isinstance(number, traced_arrays.TracedArray) else number
        number = number.item() if torch.is_tensor(number) and is_traced(number) else number
        if isinstance(number, torch.SymBool):
            number = torch.sym_ite(number, 1, 0)
        if isinstance(number, py_sym_types):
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


def _when_traced(plain: Function, traced: Function) -> Function:
    @functools.wraps(plain)
    def function(*args: Any, **kwargs: Any) -> Any:
        is_symbolic = is_traced(traced_arrays.unwrapped((args, kwargs)))
        return (traced if is_symbolic else plain)(*args, **kwargs)

    return function


class _Module:
    def __init__(self, module: ModuleType, traced: Mapping[str, Function]):
        self._module = module
        self._own = {name: _when_traced(getattr(module, name), f) for name, f in traced.items()}

    def __getattr__(self, name: str) -> Any:
        return self._own.get(name) or getattr(self._module, name)


_BUILTINS = {id(len): _len, **{id(t): _Conversion(t.__name__, (t,), {}) for t in (int, float)}}
_MODULES = (_Module(math, symbolic_math.FUNCTIONS), _Module(np, traced_arrays.FACTORIES))


def shadow_of(value: Any, used: Collection[str]) -> Any:
    """Return a shadow for a global's `value`, or None. The code uses the names in `used`."""
    for shadow in _MODULES:
        if value is shadow._module and not shadow._own.keys().isdisjoint(used):
            return shadow
        for function in shadow._own.values():
            if value is function.__wrapped__:  # type: ignore[attr-defined]
                return function
    return _BUILTINS.get(id(value))
