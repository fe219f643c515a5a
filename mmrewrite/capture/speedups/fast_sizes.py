"""Put `size_algebra` and a cache in front of torch's arithmetic on symbolic sizes.

A capture does the same few sums thousands of times, and asks sympy afresh whether each tensor is
contiguous. Sizes that depend on data, and whatever the algebra can't settle, are left to torch.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.functions import IntTrueDiv
from torch.utils._sympy.symbol import SymT, symbol_is_type

from mmrewrite.capture.speedups.periodic_sizes import as_staircase
from mmrewrite.capture.speedups.size_algebra import Expr, Prover, floor_divide, shortest_sum
from mmrewrite.rewriters.interception import Make
from mmrewrite.torch_compat.patches import TorchPatch

Function = Callable[..., Any]

_DECLARED = "mmrewrite_declared_ranges"  # an attribute of a ShapeEnv


def declare_ranges(size: Any) -> None:
    """Mark the ranges so far as the user's promises. Later ones are only the capture's guesses."""
    env = size.node.shape_env
    setattr(env, _DECLARED, Prover(dict(_bounds(env))))


def _bounds(env: Any) -> tuple[tuple[Expr, tuple[float, float]], ...]:
    def number(bound: Any, otherwise: float) -> float:
        return int(bound) if isinstance(bound, sympy.Integer) else otherwise

    def lowest(symbol: Expr, span: Any) -> float:
        return max(number(span.lower, -math.inf), 1 if symbol.is_positive else -math.inf)

    return tuple(
        (symbol, (lowest(symbol, span), number(span.upper, math.inf)))
        for symbol, span in env.var_to_range.items()
        if symbol_is_type(symbol, SymT.SIZE)
    )


def _relation(sign: str) -> Function:
    def relate(a: Expr, b: Expr, prover: Prover) -> Expr:
        verdict = prover.compare(sign, a, b)
        return sympy.Rel(a, b, sign, evaluate=False) if verdict is None else sympy.S(verdict)

    return relate


def _larger(a: Expr, b: Expr, prover: Prover) -> Expr | None:
    return a if prover.compare(">=", a, b) else b if prover.compare(">=", b, a) else None


def _smaller(a: Expr, b: Expr, prover: Prover) -> Expr | None:
    return a if prover.compare("<=", a, b) else b if prover.compare("<=", b, a) else None


# A method of SymNode: what it does to plain numbers, and to formulas.
_BINARY: dict[str, tuple[Function, Function]] = {
    "add": (operator.add, lambda a, b, _: shortest_sum(a + b)),
    "sub": (operator.sub, lambda a, b, _: shortest_sum(a - b)),
    "mul": (operator.mul, lambda a, b, _: a * b),
    "int_floordiv": (operator.floordiv, lambda a, b, _: floor_divide(a, b)),
    "mod": (operator.mod, lambda *_: None),
    "and_": (operator.and_, lambda *_: None),
    "or_": (operator.or_, lambda *_: None),
    "sym_max": (max, _larger),
    "sym_min": (min, _smaller),
    "eq": (operator.eq, _relation("==")),
    "ne": (operator.ne, _relation("!=")),
    "ge": (operator.ge, _relation(">=")),
    "gt": (operator.gt, _relation(">")),
    "le": (operator.le, _relation("<=")),
    "lt": (operator.lt, _relation("<")),
}
_ROUNDING: dict[str, Function] = {"ceil": math.ceil, "floor": math.floor, "trunc": math.trunc}


class FastSizes:
    """The speed-ups on sizes, with the results that one export has cached."""

    def __init__(self) -> None:
        self._results: dict[tuple[Any, ...], Expr] = {}
        self._provers = functools.cache(lambda bounds: Prover(dict(bounds)))
        self._latest: tuple[Any, list[Any], Prover] = (None, [], Prover({}))
        self._unbounded = Prover({})
        self._recording = False  # the result will be a node of the graph

    def patches(self) -> dict[TorchPatch, Make | Mapping[str, Make]]:
        """Map each speed-up on sizes to what makes its replacements from torch's functions."""
        return {
            TorchPatch.SIZE_ARITHMETIC: {
                name: functools.partial(self._binary, *forms) for name, forms in _BINARY.items()
            },
            TorchPatch.SIZE_ROUNDING: {
                name: functools.partial(self._rounding, plain) for name, plain in _ROUNDING.items()
            },
        }

    def _prover(self, env: Any) -> Prover:
        """The graph's own arithmetic may rely on declared ranges alone: a file has no guards."""
        if self._recording:
            return getattr(env, _DECLARED, self._unbounded)
        spans = list(env.var_to_range.values())
        if env is not self._latest[0] or spans != self._latest[1]:
            self._latest = env, spans, self._provers(_bounds(env))
        return self._latest[2]

    def _record(self, origin: Function, *nodes: Any) -> Any:
        """torch adds a node to the graph, and calls the same method again for its value."""
        before, self._recording = self._recording, True
        try:
            return origin(*nodes)
        finally:
            self._recording = before

    def _binary(self, on_numbers: Function, on_formulas: Function, origin: Function) -> Function:
        def method(node: Any, other: Any) -> Any:
            x, y = node._hint, getattr(other, "_hint", None)
            if type(x) is not type(y) or type(x) is not (bool if is_logic else int):
                return origin(node, other)
            if get_proxy_mode():
                return self._record(origin, node, other)
            hint, env = on_numbers(x, y), node.shape_env
            key = (on_numbers, node.expr, other.expr, self._prover(env))
            if (result := self._results.get(key)) is None:
                result = on_formulas(*key[1:])
                result = origin(node, other)._expr if result is None else result
                result = self._results[key] = as_staircase(result) if type(hint) is int else result
            return SymNode(result, env, type(hint), hint)

        is_logic = on_numbers in (operator.and_, operator.or_)
        return method

    def _rounding(self, rounding: Function, origin: Function) -> Function:
        """ceil(a / b) = (a + b - 1)//b, which can be reasoned about as a float can't."""

        def method(node: Any) -> Any:
            ratio = node.expr
            if node._hint is None or not isinstance(ratio, IntTrueDiv):
                return origin(node)
            if get_proxy_mode():
                return self._record(origin, node)
            a, b = ratio.args
            is_natural = self._prover(node.shape_env).compare(">=", a, sympy.S.Zero)
            if not (b.is_Integer and b > 0) or (rounding is math.trunc and not is_natural):
                return origin(node)
            result = floor_divide(a + b - 1 if rounding is math.ceil else a, b)
            return SymNode(result, node.shape_env, int, rounding(node._hint))

        return method
