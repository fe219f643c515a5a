"""Shorten a formula of one size by tabulating it, as padding chosen by `if h % 2` needs.

Sums, quotients and remainders by constants, and extremes of parts that rise alike, all satisfy
f(h + period) = f(h) + period * slope. Two such formulas that agree over one period are equal.
"""

from __future__ import annotations

import functools
import math
from builtins import max, min  # noqa: UP029 (torch.export swaps these for slow ones)
from collections import Counter
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import sympy
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

Expr = Any

_LONGEST_PERIOD = 512
_COMBINE: dict[Any, Callable[..., int]] = {
    sympy.Add: lambda *values: sum(values),
    sympy.Mul: lambda *values: math.prod(values),
    FloorDiv: lambda a, b: a // b,
    **dict.fromkeys((Mod, PythonMod), lambda a, b: a % b),
    Max: max,
    Min: min,
}


class _Table(NamedTuple):
    """The values from h = 0 for one period, and what each further period adds."""

    values: tuple[int, ...]
    rise: int

    @property
    def slope(self) -> Fraction:
        return Fraction(self.rise, len(self.values))

    def at(self, h: int) -> int:
        periods, place = divmod(h, len(self.values))
        return self.values[place] + periods * self.rise


@functools.lru_cache(maxsize=4096)
def _table(expr: Expr) -> _Table | None:
    if expr.is_Integer or expr.is_Symbol:
        return _Table((0,), 1) if expr.is_Symbol else _Table((int(expr),), 0)
    parts: list[Any] = [_table(part) for part in expr.args]
    if type(expr) not in _COMBINE or None in parts:
        return None
    period = _period(expr, parts)
    if not 0 < period <= _LONGEST_PERIOD:
        return None
    *values, last = (_COMBINE[type(expr)](*(p.at(h) for p in parts)) for h in range(period + 1))
    return _Table(tuple(values), last - values[0])


def _period(expr: Expr, parts: list[_Table]) -> int:
    """A period of `expr`, given the tables of its arguments, or 0 if none is known."""
    period = math.lcm(*(len(part.values) for part in parts))
    if isinstance(expr, (Max, Min)):
        return period if len({part.slope for part in parts}) == 1 else 0
    if expr.is_Mul:
        varying = [part for part in parts if part.rise or len(part.values) > 1]
        return period if len(varying) < 2 or not any(part.rise for part in varying) else 0
    if expr.is_Add:
        return period
    divisor = int(expr.args[1]) if expr.args[1].is_Integer else 0
    return period * divisor // math.gcd(divisor, parts[0].rise) if divisor > 0 else 0


@functools.lru_cache(maxsize=4096)
def _length(expr: Expr) -> int:
    return 1 + sum(map(_length, expr.args))


def as_staircase(expr: Expr) -> Expr:
    """Write `expr` as a*h + m*((h + c)//b) + k, if it is that and that is shorter."""
    if not expr.has(Max, Min, Mod, PythonMod) or len(expr.free_symbols) != 1:
        return expr
    table = _table(expr)
    return min(expr, _staircase(expr, table), key=_length) if table else expr


def _staircase(expr: Expr, table: _Table) -> Expr:
    (h,), period = expr.free_symbols, len(table.values)
    steps = [table.at(n + 1) - table.at(n) for n in range(period)]
    counts = Counter(steps)
    usual = max(counts, key=lambda step: (counts[step], -abs(step)))
    jumps = [n for n, step in enumerate(steps) if step != usual]
    if not jumps:
        return usual * h + table.at(0)
    width = period // len(jumps)
    if len(counts) > 2 or period % width or jumps != list(range(jumps[0] % width, period, width)):
        return expr
    stairs = FloorDiv(h + width - 1 - jumps[0], width, evaluate=False)
    return usual * h + (steps[jumps[0]] - usual) * stairs + table.at(0)
