"""Small helpers for building and reading syntax trees."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import Any

Block = list[ast.stmt]

RUNTIME = "_flow"  # the name under which rewritten text finds `runtime.api`
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.While)


def load(name: str) -> ast.Name:
    """Build a read of a variable."""
    return ast.Name(name, ast.Load())


def placed(node: Any, like: ast.AST) -> Any:
    """Return `node` with the position of `like`, where its errors will be reported."""
    return ast.fix_missing_locations(ast.copy_location(node, like))


def assign(name: str, value: Any, like: ast.AST) -> ast.stmt:
    """Build `name = value`, at the position of `like`."""
    value = value if isinstance(value, ast.expr) else ast.Constant(value)
    return placed(ast.Assign([ast.Name(name, ast.Store())], value), like)


def call(name: str, *args: ast.expr, **named: ast.expr) -> ast.Call:
    """Build a call of the runtime's function `name`."""
    keywords = [ast.keyword(key, value) for key, value in named.items()]
    return ast.Call(ast.Attribute(load(RUNTIME), name, ast.Load()), list(args), keywords)


def signature(*names: str) -> ast.arguments:
    """Build a list of plain parameters."""
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def deferred(value: ast.expr, *names: str) -> ast.Lambda:
    """Build `lambda *names: value`."""
    return ast.Lambda(signature(*names), value)


def in_scope(nodes: Iterable[ast.AST], stop: tuple[type, ...] = FUNCTIONS) -> Iterator[ast.AST]:
    """Walk `nodes`, yielding but not entering those of the kinds in `stop`."""
    for node in nodes:
        yield node
        if not isinstance(node, stop):
            yield from in_scope(ast.iter_child_nodes(node), stop)


def contains(nodes: Iterable[ast.AST], *kinds: type) -> bool:
    """Whether `nodes` hold a node of one of `kinds`, outside nested functions."""
    return any(isinstance(node, kinds) for node in in_scope(nodes))


def bound_names(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables that `nodes` assign or delete."""
    names: set[str] = set()
    for node in in_scope(nodes, (*FUNCTIONS, *COMPREHENSIONS)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, COMPREHENSIONS):
            names |= {n.target.id for n in ast.walk(node) if isinstance(n, ast.NamedExpr)}
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):
            names.add(name)
    return names


def read_names(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables that `nodes` need a value for, also inside nested functions."""
    names = set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
    return names


def blocks_of(statement: ast.stmt) -> list[Block]:
    """The lists of statements directly inside a statement, unless it is a definition."""
    if isinstance(statement, FUNCTIONS):
        return []
    parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    fields = ("body", "orelse", "finalbody")
    return [getattr(part, field) for part in parts for field in fields if hasattr(part, field)]


def ends_in(block: Block, *kinds: type) -> bool:
    """Whether every way through `block` ends in a statement of one of `kinds`."""
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return ends_in(last.body, *kinds) and ends_in(last.orelse, *kinds)
    if isinstance(last, ast.With):
        return ends_in(last.body, *kinds)
    return isinstance(last, kinds)


def only_raises(block: Block) -> bool:
    """Whether every way through `block` raises."""
    return ends_in(block, ast.Raise) and not contains(block, ast.Return, ast.Break, ast.Continue)
