"""Numbers that remember how they were computed, so that a size isn't fixed by being read.

They pass for `int` and `float` in Python, and for symbolic numbers in torch's argument parser.
Whatever needs the plain number, such as a comparison or `range`, gets it with an assumption.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

_ARITHMETIC = (
    "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"
)  # fmt: skip
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNARY: dict[str, Callable[..., Any]] = {
    "neg": operator.neg, "pos": operator.pos, "abs": abs, "floor": math.floor, "ceil": math.ceil,
    "trunc": math.trunc, "round": round, "sym_float": torch.sym_float, "sym_int": torch.sym_int,
    "sym_max": torch.sym_max, "sym_min": torch.sym_min,
}  # fmt: skip


class Tracker(Protocol):
    def calculate(self, function: Callable[..., Any], *operands: Any) -> Any: ...

    def specialize(self, symbol: Symbol) -> Any: ...


class Symbol:
    def __init__(self, value: Any, tracker: Tracker):
        self.value, self.tracker = value, tracker

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __bool__(self) -> bool:
        return bool(self.tracker.calculate(operator.ne, self, 0))

    def __int__(self) -> int:
        return int(self.tracker.specialize(self))

    def __float__(self) -> float:
        return float(self.tracker.specialize(self))

    def __hash__(self) -> int:
        return hash(self.tracker.specialize(self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.tracker.specialize(self), dtype)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other  # type: ignore[operator]

    def __deepcopy__(self, memo: Any) -> Symbol:
        return self

    def __copy__(self) -> Symbol:
        return self

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)


class _Int(Symbol, torch.SymInt):
    def __index__(self) -> int:
        return int(self)


class _Float(Symbol, torch.SymFloat):
    pass


def symbol_for(value: int | float, tracker: Tracker) -> Symbol:
    return (_Float if isinstance(value, float) else _Int)(value, tracker)


def is_symbol(value: Any) -> bool:
    return type(value) in (_Int, _Float)


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, *others: Any) -> Any:
        if not all(isinstance(other, (int, float)) for other in others):
            return NotImplemented
        return self.tracker.calculate(
            function, *((*others, self) if reflected else (self, *others))
        )

    return method


for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(Symbol, f"__{_name}__", _method(getattr(operator, f"__{_name}__")))
for _name in _ARITHMETIC:
    setattr(Symbol, f"__r{_name}__", _method(getattr(operator, f"__{_name}__"), reflected=True))
for _name, _function in _UNARY.items():
    setattr(Symbol, f"__{_name}__", _method(_function))


def plain(value: Any) -> Any:
    """Return `value` with the example's number in place of each symbol."""
    kind = type(value)
    if kind in (_Int, _Float):
        return value.value
    if kind in (tuple, list, torch.Size):
        return kind([plain(item) for item in value])
    if kind is dict:
        return {key: plain(item) for key, item in value.items()}
    return slice(*plain((value.start, value.stop, value.step))) if kind is slice else value
