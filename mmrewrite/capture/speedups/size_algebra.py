"""Integer arithmetic on size formulas, which stays short where sympy's grows with every layer.

    ((h - 1)//2 + 1 - 1)//2 + 1      = (h + 3)//4
    h + (7 - h % 7) % 7              = 7 * ((h + 6)//7)
    max(2 * ceil(h / 2) + 1 - h, 0)  = 2 * ((h + 1)//2) + 1 - h

Every step is an identity on the integers. A function that has nothing to offer returns None.
"""

from __future__ import annotations

import functools
import math
from builtins import max, min  # noqa: UP029 (torch.export swaps these for slow ones)
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import sympy
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

Expr = Any
Terms = dict[Expr, Any]  # a sum, as the coefficient of each product; that of ONE is the constant
Interval = tuple[float, float]

ONE = sympy.S.One
_ANY: Interval = (-math.inf, math.inf)
_PROOF_STEPS = 40


def terms_of(expr: Expr) -> Terms:
    """Return a sum as the integer coefficient of each of its products."""
    terms: Terms = {}
    for term in sympy.Add.make_args(expr):
        factor, rest = term.as_coeff_Mul()
        factor, rest = (int(factor), rest) if factor.is_Integer else (1, term)
        terms[rest] = terms.get(rest, 0) + factor
    return terms


def _plus(terms: Terms, others: Terms, times: Any = 1) -> Terms:
    total = dict(terms)
    for atom, factor in others.items():
        total[atom] = total.get(atom, 0) + factor * times
    return {atom: factor for atom, factor in total.items() if factor}


def _sum(terms: Terms) -> Expr:
    return sympy.Add(*(factor * atom for atom, factor in terms.items()))


def _by_constant(atom: Expr, *kinds: type) -> int:
    """The positive constant by which a quotient or a remainder divides, or 0."""
    divides = isinstance(atom, kinds) and atom.args[1].is_Integer  # type: ignore[attr-defined]
    return max(int(atom.args[1]), 0) if divides else 0


def floor_divide(a: Expr, b: Expr) -> Expr | None:
    """Return `a // b` in normal form, or None unless the divisor is a positive constant."""
    if not b.is_Integer:
        a, b = (a / b).as_numer_denom() if not a.is_Add else (a, b)
    return _quotient(terms_of(a), int(b)) if b.is_Integer and b > 0 else None


def _quotient(terms: Terms, divisor: int) -> Expr:
    """The normal form is `whole + (rest + k)//divisor`, with 0 <= k < divisor."""
    constant = terms.get(ONE, 0)
    varying = {atom: factor for atom, factor in terms.items() if atom is not ONE}
    whole = _sum({atom: k // divisor for atom, k in varying.items() if k % divisor == 0})
    rest = {atom: factor for atom, factor in varying.items() if factor % divisor}
    if not rest:
        return whole + constant // divisor
    if all(factor < 0 for factor in rest.values()):
        return whole - _quotient(_plus({ONE: divisor - 1 - constant}, rest, -1), divisor)
    common = math.gcd(divisor, *rest.values())
    rest = {atom: factor // common for atom, factor in rest.items()}
    constant, divisor = constant // common, divisor // common
    (atom, factor), *others = rest.items()
    if not others and factor == 1 and (inner := _by_constant(atom, FloorDiv)):
        nested = _plus(terms_of(atom.args[0]), {ONE: constant * inner})
        return whole + _quotient(nested, inner * divisor)
    top = _sum(rest) + constant % divisor
    return whole + constant // divisor + FloorDiv(top, divisor, evaluate=False)


def shortest_sum(total: Expr) -> Expr:
    """Write remainders as quotients where that leaves fewer terms, as it does after padding."""
    terms = terms_of(total)
    if not any(_by_constant(atom, Mod, PythonMod) for atom in terms):
        return total
    return _sum(min(terms, _without_remainders(terms, 1), _without_remainders(terms, -1), key=len))


def _without_remainders(terms: Terms, sign: int) -> Terms:
    """a % c = a - c * (a // c). For c = 2 that is also -a % 2, which `sign` selects."""
    total: Terms = {}
    for atom, factor in terms.items():
        same = {atom: 1}
        if divisor := _by_constant(atom, Mod, PythonMod):
            top = _without_remainders(terms_of(atom.args[0]), sign)
            top = _plus({}, top, sign if divisor == 2 else 1)
            same = _plus(top, terms_of(_quotient(top, divisor)), -divisor)
        total = _plus(total, same, factor)
    return total


class Prover:
    """Decides comparisons for all sizes within `bounds`, where a few steps of reasoning can."""

    def __init__(self, bounds: Mapping[Expr, Interval]):
        self.bounds = bounds
        self.interval = functools.cache(self._interval)
        self.compare = functools.cache(self._compare)

    def _compare(self, relation: str, a: Expr, b: Expr) -> bool | None:
        if relation in ("<", "<="):
            return self.compare(relation.replace("<", ">"), b, a)
        if relation == "!=":
            equal = self.compare("==", a, b)
            return None if equal is None else not equal
        if relation == "==":
            low, high = self.compare(">=", a, b), self.compare(">=", b, a)
            return False if False in (low, high) else low and high
        gap = _plus(_plus(terms_of(a), terms_of(b), -1), {ONE: -(relation == ">")})
        if self._is_natural(gap, iter(range(_PROOF_STEPS))):
            return True
        below = _plus({ONE: -1}, gap, -1)
        return False if self._is_natural(below, iter(range(_PROOF_STEPS))) else None

    def _is_natural(self, terms: Terms, steps: Iterator[int]) -> bool:
        """Whether a sum, whose value is an integer, is never below 0.

        Where its terms' own ranges don't show it, bound the outermost by its arguments, so that
        it can cancel: a//c lies between (a - c + 1)/c and a/c.
        """
        if sum(k * self.interval(atom)[k < 0] for atom, k in terms.items()) > -1:
            return True
        if next(steps, None) is None:
            return False
        if any(_by_constant(atom, Mod, PythonMod) for atom in terms):
            return self._is_natural(_without_remainders(terms, 1), steps)
        opening = [a for a in terms if isinstance(a, (Max, Min)) or _by_constant(a, FloorDiv)]
        if not opening:
            return False
        atom = max(opening, key=_depth)
        factor, rest = terms[atom], _plus(terms, {atom: terms[atom]}, -1)
        if divisor := _by_constant(atom, FloorDiv):
            top = _plus(terms_of(atom.args[0]), {ONE: (1 - divisor) * (factor > 0)})
            return self._is_natural(_plus(rest, top, Fraction(factor, divisor)), steps)
        cases = (self._is_natural(_plus(rest, terms_of(arg), factor), steps) for arg in atom.args)
        return any(cases) if isinstance(atom, Max) == (factor > 0) else all(cases)

    def _interval(self, expr: Expr) -> tuple[Any, Any]:
        if expr.is_Integer:
            return int(expr), int(expr)
        if expr.is_Symbol:
            return self.bounds.get(expr, _ANY)
        if divisor := _by_constant(expr, Mod, PythonMod):
            return 0, divisor - 1
        if not isinstance(expr, (sympy.Add, sympy.Mul, sympy.Pow, FloorDiv, Max, Min)):
            return _ANY
        lows, highs = zip(*map(self.interval, expr.args), strict=True)
        if expr.is_Add:
            return sum(lows), sum(highs)
        if isinstance(expr, (Max, Min)):
            pick = max if isinstance(expr, Max) else min
            return pick(lows), pick(highs)
        if expr.is_Mul:
            return functools.reduce(_product, zip(lows, highs, strict=True))
        if expr.is_Pow:
            known = lows[0] >= 0 and 0 < lows[1] == highs[1]
            return (lows[0] ** lows[1], highs[0] ** lows[1]) if known else _ANY
        if divisor := _by_constant(expr, FloorDiv):
            return _floor(lows[0], divisor), _floor(highs[0], divisor)
        return (0, highs[0]) if lows[0] >= 0 and lows[1] >= 1 else _ANY


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _floor(bound: float, divisor: int) -> float:
    return bound if isinstance(bound, float) else bound // divisor


@functools.lru_cache(maxsize=4096)
def _depth(expr: Expr) -> int:
    return 1 + max(map(_depth, expr.args), default=0)
