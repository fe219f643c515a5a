"""Conditions that relate dynamic axes, such as `height <= 2 * width`, as a manifest stores them.

They are Python expressions, but a manifest is data: only arithmetic on the axes is evaluated.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

LONGEST = 10_000  # characters

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
    ast.Pow: math.pow, ast.USub: operator.neg, ast.Not: operator.not_,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (abs, bool, float, int, max, min, round)},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "log2", "sqrt", "trunc")},
    "torch.sym_float": float,
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch._sym_sqrt": math.sqrt,
}


def satisfied(condition: str, sizes: Mapping[str, int]) -> bool:
    """Evaluate `condition`. Raises `ValueError` if it is not arithmetic on these axes."""
    try:
        return bool(_value(_parsed(condition, tuple(sizes)), list(sizes.values())))
    except ArithmeticError:
        return False


@functools.lru_cache(maxsize=1024)
def _parsed(condition: str, axes: tuple[str, ...]) -> ast.expr:
    """An axis may have any name, so each becomes `_N` first."""
    names = "|".join(map(re.escape, sorted(axes, key=len, reverse=True))) or "(?!)"
    pattern = rf"(?<![\w.])({names})(?![\w.(])"
    if len(condition) > LONGEST:
        raise ValueError(f"a condition on sizes is longer than {LONGEST} characters")
    try:
        text = re.sub(pattern, lambda match: f"_{axes.index(match[0])}", condition)
        return ast.parse(text, mode="eval").body
    except SyntaxError:
        raise ValueError(f"{condition!r} is not a condition on sizes") from None


def _value(node: ast.expr, sizes: list[int]) -> Any:
    def of(inner: ast.expr) -> Any:
        return _value(inner, sizes)

    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name) if name[1:].isdigit() and int(name[1:]) < len(sizes):
            return sizes[int(name[1:])]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](of(operand))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
            type(op) in _OPERATORS
        ):
            return _OPERATORS[type(op)](of(left), of(right))
        case ast.BoolOp(op=op, values=values):
            return (all if isinstance(op, ast.And) else any)(map(of, values))
        case ast.IfExp(test=test, body=body, orelse=otherwise):
            return of(body if of(test) else otherwise)
        case ast.Call(func=func, args=args, keywords=[]) if ast.unparse(func) in _FUNCTIONS:
            return _FUNCTIONS[ast.unparse(func)](*map(of, args))
    raise ValueError(f"{ast.unparse(node)} is not arithmetic on sizes")
