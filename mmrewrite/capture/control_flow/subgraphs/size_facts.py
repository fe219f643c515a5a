"""Suppose a condition on sizes while one side of a branch is traced, and forget it afterwards."""

from __future__ import annotations

import contextlib
import copy
import functools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import sympy
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv, ShapeGuard
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import bound_sympy

Expr = Any  # a sympy expression
Point = Mapping[Any, int]  # a value for each symbol

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Min, Max = functions.Min, functions.Max

_DIVISIONS = (functions.FloorDiv, functions.Mod, functions.PythonMod)
_SAMPLES = 400


@dataclass(frozen=True)
class Facts:
    """What holds in a region, and sizes at which it is reached if the example's are not such."""

    conditions: tuple[Expr, ...] = ()
    hints: Point = field(default_factory=dict)

    def plus(self, conditions: Iterable[Expr], hints: Point | None = None) -> Facts:
        """Return these facts with more conditions and hints."""
        merged = tuple(dict.fromkeys((*self.conditions, *conditions)))
        return Facts(merged, {**self.hints, **(hints or {})})


@dataclass
class Learned:
    """What the operators of a region assumed, beyond its facts."""

    guards: list[ShapeGuard] = field(default_factory=list)
    checks: list[Expr] = field(default_factory=list)


def current_env() -> ShapeEnv:
    """Return what the capture under way knows about its symbolic sizes."""
    return cast(ShapeEnv, cast(FakeTensorMode, torch._guards.detect_fake_mode()).shape_env)


def expr_of(number: Any) -> Expr:
    """Return the sympy expression of a plain or symbolic number."""
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def follows_data(expr: Expr) -> bool:
    """Whether an expression has an unbacked symbol, whose value depends on data."""
    return bool(symbolic_shapes.free_unbacked_symbols(expr))


def fixes_a_size(condition: Expr) -> bool:
    """Whether a condition is an equation with a constant."""
    return isinstance(condition, sympy.Eq) and any(side.is_Integer for side in condition.args)


def needs_data(error: BaseException) -> bool:
    """Whether a capture stopped because it was asked for what only the data can tell."""
    return isinstance(error, (GuardOnDataDependentSymNode, DataDependentOutputException))


def settled(env: ShapeEnv, condition: Expr) -> bool | None:
    """Return the value that a condition has at every size, if it has one. Assumes nothing."""
    value = condition if condition.is_Atom else env._maybe_evaluate_static(condition)
    return None if value is None else bool(value)


def bounds(env: ShapeEnv, expr: Expr, ranges: Any = None) -> tuple[int | None, int | None]:
    """The least and greatest value, or None. torch bounds some sizes by the largest integer.

    `ranges` is an earlier copy of the symbols' ranges, to use in place of what was learned since.
    """
    expr = env.replace(expr)
    found = bound_sympy(expr, {**env.var_to_range, **ranges}) if ranges else env.bound_sympy(expr)
    low, high = (
        int(n) if isinstance(n, sympy.Integer) and abs(n) < 2**48 else None
        for n in (found.lower, found.upper)
    )
    return low, high


def may_divide_by_zero(env: ShapeEnv, expr: Expr) -> bool:
    """Whether an expression has a divisor that isn't known to be positive."""
    return any((bounds(env, part.args[1])[0] or 0) < 1 for part in expr.atoms(*_DIVISIONS))


@contextlib.contextmanager
def supposing(fake_mode: Any, facts: Facts) -> Iterator[Learned]:
    """Assume `facts` in a block, and afterwards forget all that it learned about older sizes."""
    env, learned = fake_mode.shape_env, Learned()
    names = ("guards", "axioms", "replacements", "divisible", "backed_var_to_val")
    saved = {name: copy.copy(getattr(env, name)) for name in names}
    ranges, evaluate = dict(env.var_to_range), vars(env).get("_evaluate_expr")
    checks = env.deferred_runtime_asserts
    env.deferred_runtime_asserts = {symbol: list(items) for symbol, items in checks.items()}
    try:
        if facts.hints:  # each symbolic number remembers its value in the example
            env.backed_var_to_val.update({s: sympy.Integer(n) for s, n in facts.hints.items()})
            env._evaluate_expr = functools.partial(_without_hint, env)
        _forget(fake_mode)
        for condition in facts.conditions:
            if condition.free_symbols <= ranges.keys():
                env.guard_or_defer_runtime_assert(env.replace(condition), "in this branch")
        first = len(env.guards)
        known = {id(item) for items in env.deferred_runtime_asserts.values() for item in items}
        yield learned
        learned.guards = env.guards[first:]
        for items in env.deferred_runtime_asserts.values():
            learned.checks += [item.expr for item in items if id(item) not in known]
    finally:
        saved["replacements"].update({s: e for s, e in env.replacements.items() if s not in ranges})
        for name, value in saved.items():
            setattr(env, name, value)
        env.var_to_range.update(ranges)
        env.deferred_runtime_asserts = checks
        vars(env).pop("_evaluate_expr", None)
        if evaluate:
            env._evaluate_expr = evaluate
        _forget(fake_mode)


def _without_hint(env: ShapeEnv, expr: Expr, hint: Any = None, *rest: Any, **named: Any) -> Expr:
    return type(env)._evaluate_expr(env, expr, None, *rest, **named)


def _forget(fake_mode: Any) -> None:
    """torch's caches rely on knowledge only ever growing."""
    env = fake_mode.shape_env
    for method in vars(ShapeEnv).values():
        while method is not None:
            getattr(method, "cache_clear", tuple)()
            method = getattr(method, "__wrapped__", None)
    env._version_counter += 1
    env._replacements_version_counter += 1
    env._resimplify_floor_div_axioms = True
    env.fake_tensor_cache.clear()
    fake_mode.epoch += 1  # a tensor remembers the symbol of its `item()` and `nonzero()`


def consequences(env: ShapeEnv, condition: Expr) -> list[Expr]:
    """Spell a condition out in the forms that torch draws conclusions from."""
    condition = condition.to_nnf(simplify=False)
    parts = list(condition.args) if isinstance(condition, sympy.And) else [condition]
    for symbol in symbolic_shapes.free_unbacked_symbols(condition):
        if symbol.is_integer and bounds(env, symbol)[0] == 0:
            with contextlib.suppress(ArithmeticError):
                if condition.xreplace({symbol: sympy.Integer(0)}) is sympy.false:
                    parts.insert(0, sympy.Ge(symbol, 1))
    return parts


def conditional(guard: ShapeGuard, path: Expr) -> ShapeGuard:
    """Return the guard that `guard` holds wherever `path` does."""
    return ShapeGuard(sympy.Or(sympy.Not(path), guard.expr), guard.sloc, guard.size_oblivious)


def new_guard(env: ShapeEnv, condition: Expr) -> ShapeGuard:
    """Return a guard on `condition`, located at the line that is running."""
    return ShapeGuard(condition, env._get_sloc(), False)


@functools.lru_cache(maxsize=4096)
def formula(expr: Expr) -> Callable[[Point], Any]:
    """Compile an expression. It gives None where it is undefined."""
    code = compile(PythonPrinter().doprint(expr), "<size formula>", "eval")
    symbols = [(symbol.name, symbol) for symbol in expr.free_symbols]
    scope = dict(symbolic_shapes.SYMPY_INTERP)

    def evaluate(point: Point) -> Any:
        try:
            return eval(code, scope, {name: point[symbol] for name, symbol in symbols})
        except (ArithmeticError, ValueError):
            return None

    return evaluate


def example_point(env: ShapeEnv) -> dict[Any, int]:
    """Return each input symbol's value in the example."""
    return {symbol: int(value) for symbol, value in env.backed_var_to_val.items()}


def samples(env: ShapeEnv, *exprs: Expr) -> list[Point]:
    """Sizes within their ranges, the nearest to the example first. Only those in `exprs` vary."""
    example, draw = example_point(env), random.Random(0)
    symbols = sorted({s for expr in exprs for s in expr.free_symbols}, key=str)
    numbers = {abs(int(n)) for expr in exprs for n in expr.atoms(sympy.Integer)}
    numbers |= {example[symbol] for symbol in symbols}
    usual = {*range(66), *(n * 2**k + d for n in numbers for k in range(7) for d in range(-3, 4))}
    usual |= {2**k for k in range(21)}
    choices = {}
    for symbol in symbols:
        low, high = bounds(env, symbol)
        near = range(example[symbol] - 32, example[symbol] + 33)
        choices[symbol] = sorted(n for n in {*usual, *near} if (low or 0) <= n <= (high or n))
    points = [{**example, symbol: n} for symbol in symbols for n in choices[symbol]]
    if len(symbols) > 1:
        shared = set.intersection(*map(set, choices.values()))
        points += [{**example, **dict.fromkeys(symbols, n)} for n in sorted(shared)]
        points += [
            {**example, **{s: draw.choice(choices[s]) for s in symbols}} for _ in range(_SAMPLES)
        ]
    return sorted(points, key=lambda point: sum(abs(point[s] - example[s]) for s in symbols))


def witness(env: ShapeEnv, condition: Expr, least: int = 0) -> Point | None:
    """Find sizes at which `condition` holds, along with all that has been assumed so far.

    Returns those that differ from the example's. Sizes past the very edge are preferred, since a
    dimension that comes out as 0 or 1 there would be mistaken for a special case.
    """
    example, holds, symbols = example_point(env), formula(condition), condition.free_symbols
    if holds(example):
        return {}
    guards = [env.replace(guard.expr) for guard in env.guards]
    others = [formula(g) for g in guards if g.free_symbols & symbols and not follows_data(g)]
    found = []
    for point in samples(env, condition):
        changed = {s: point[s] for s in symbols if point[s] != example[s]}
        if holds(point) and min(changed.values()) >= least and all(g(point) for g in others):
            found.append(changed)
            if len(found) == 6:
                break
    return max(found, key=lambda changed: min(changed.values()), default=None)


def indicator(condition: Expr) -> Expr | None:
    """Return an integer expression that is 1 where `condition` holds and 0 elsewhere."""
    condition = condition.to_nnf(simplify=False)
    if isinstance(condition, (sympy.And, sympy.Or)):
        parts = [indicator(part) for part in condition.args]
        combine = Min if isinstance(condition, sympy.And) else Max
        return None if None in parts else combine(*parts)
    if not condition.is_Relational or not (gap := condition.lhs - condition.rhs).is_integer:
        return None
    distance = Max(gap, -gap)
    excess = {">": gap, ">=": gap + 1, "<": -gap, "<=": 1 - gap, "!=": distance, "==": 1 - distance}
    return Min(Max(excess[condition.rel_op], 0), 1)
