"""NumPy's functions on symbolic numbers: a formula where there is one, and else a traced array."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.types import py_sym_types
from torch.utils._pytree import tree_leaves, tree_map_only

from mmrewrite.capture.sizes import symbolic_math, traced_arrays
from mmrewrite.capture.sizes.symbolic_math import INTEGERS, NUMBERS, as_number, guarded_value

Function = Callable[..., Any]


def _whole(rounding: Function) -> Function:
    """NumPy rounds a float to a float."""
    return lambda x: x if isinstance(x, INTEGERS) else torch.sym_float(rounding(x))


_larger, _smaller = torch.sym_max, torch.sym_min
_OPERATORS = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "power": "pow",
    "floor_divide": "floordiv", "remainder": "mod", "negative": "neg", "absolute": "abs",
    "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "equal": "eq",
    "not_equal": "ne",
}  # fmt: skip
_AS_IN_MATH = "sqrt exp log log2 log10 sin cos tanh hypot gcd lcm isnan isinf isfinite"

_OF_NUMBERS: dict[str, Function] = {
    **{name: getattr(operator, same) for name, same in _OPERATORS.items()},
    **{name: symbolic_math.FUNCTIONS[name] for name in _AS_IN_MATH.split()},
    "ceil": _whole(math.ceil),
    "floor": _whole(math.floor),
    **dict.fromkeys(("trunc", "fix"), _whole(math.trunc)),
    "rint": lambda x: torch.sym_float(round(x)),
    **dict.fromkeys(("round", "around"), _whole(round)),
    "maximum": _larger,
    "minimum": _smaller,
    "clip": lambda x, low, high: _smaller(_larger(x, low), high),
}
_OF_LISTS: dict[str, Function] = {
    "sum": sum,
    "prod": math.prod,
    "mean": lambda xs: sum(xs) / len(xs),
    **dict.fromkeys(("max", "amax"), functools.partial(functools.reduce, _larger)),
    **dict.fromkeys(("min", "amin"), functools.partial(functools.reduce, _smaller)),
}


def call(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Return `function(*args, **kwargs)` for a function of NumPy's and symbolic arguments."""
    name, count = function.__name__, getattr(function, "nin", 3 if function is np.clip else 1)
    if len(args) == count and not kwargs:
        if name in _OF_NUMBERS and _are_numbers(args):
            return _OF_NUMBERS[name](*map(as_number, args))
        if name in _OF_LISTS and isinstance(args[0], (list, tuple)) and _are_numbers(args[0]):
            return _OF_LISTS[name]([*map(as_number, args[0])])
    if any(map(torch.is_tensor, tree_leaves(traced_arrays.unwrapped((args, kwargs))))):
        return traced_arrays.call_counterpart(function, *args, **kwargs)
    if not traced_arrays.has_counterpart(function):
        args, kwargs = tree_map_only(py_sym_types, guarded_value, (args, kwargs))
        return function(*args, **kwargs)
    result = traced_arrays.call_counterpart(function, *args, **kwargs)
    is_scalar = isinstance(result, traced_arrays.TracedArray) and not result.ndim
    return result.item() if is_scalar and name not in traced_arrays.FACTORIES else result


def _are_numbers(items: Any) -> bool:
    return all(isinstance(item, NUMBERS) for item in items)


def array_ufunc(_: Any, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """`__array_ufunc__` for a symbolic number."""
    return call(ufunc, *args, **kwargs) if method == "__call__" else NotImplemented


def astype(number: Any, dtype: Any) -> Any:
    """`astype` for a symbolic number that stands for one of NumPy's scalars."""
    scalar = traced_arrays.FACTORIES["array"](number, dtype)
    if scalar.dtype in (np.int32, np.int64):
        return torch.sym_int(number)
    return scalar.item()
