"""Rewrite `try` as `if`, where the failure of what it guards can be computed.

try:                          with (catcher := Catcher(E)):
    y = solve(a, b)               value = catcher.call(solve, a, b)
except E:               ->    if catcher.failed:
    y = b                         y = b
                              else:
                                  y = value
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection

from mmrewrite.capture.control_flow.runtime.catching import WITH_STATUS
from mmrewrite.capture.control_flow.syntax.expressions import name_of
from mmrewrite.capture.control_flow.syntax.nodes import (
    COMPREHENSIONS,
    Block,
    contains,
    load,
    placed,
)

CATCHER = "_Catcher"
_STATEMENTS = (ast.Assign, ast.AugAssign, ast.Expr, ast.Return)
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.Compare, *COMPREHENSIONS)


class TryAsIf(ast.NodeTransformer):
    """Rewrites the `try` statements of plain statements whose one handler is at one of `lines`."""

    def __init__(self, lines: Collection[int]):
        self.lines = lines

    def visit_Try(self, node: ast.Try) -> ast.AST | Block:
        self.generic_visit(node)
        if len(node.handlers) != 1 or node.finalbody:
            return node
        handler = node.handlers[0]
        names = {part.id for part in ast.walk(handler) if isinstance(part, ast.Name)}
        needs_error = handler.name in names or contains(handler.body, ast.Raise)
        is_plain = all(isinstance(each, _STATEMENTS) and each.value for each in node.body)
        if handler.lineno not in self.lines or needs_error or not is_plain:
            return node
        block = node.orelse
        for statement in reversed(node.body):
            block = _guarded(statement, handler, block)
        return block


def _guarded(statement: ast.stmt, handler: ast.ExceptHandler, rest: Block) -> Block:
    place = f"{statement.lineno}_{statement.col_offset}"
    catcher, value = f"_catcher_{place}", f"_value_{place}"
    kinds = handler.type or load("BaseException")
    made = ast.Call(load(CATCHER), [ast.Constant(handler.lineno), kinds], [])
    computed = _Fallible(catcher).visit(vars(statement)["value"])
    vars(statement)["value"] = load(value)
    failed = ast.Attribute(load(catcher), "failed", ast.Load())
    block = [
        _assign(catcher, made),
        _assign(value, ast.Constant(None)),
        ast.With([ast.withitem(load(catcher))], [placed(_assign(value, computed), statement)]),
        ast.If(failed, copy.deepcopy(handler.body), [statement, *rest]),
    ]
    return [placed(each, statement) for each in block]


def _assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


class _Fallible(ast.NodeTransformer):
    """Hands the catcher each operation that may fail, but for those that may not be run."""

    def __init__(self, catcher: str):
        self.catcher = catcher

    def visit(self, node: ast.AST) -> ast.expr:
        return node if isinstance(node, _CONDITIONAL) else super().visit(node)  # type: ignore[return-value]

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.slice, (ast.Slice, ast.Tuple, ast.Constant)):
            return node
        return ast.Call(self._method("item"), [node.value, node.slice], [])

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if (name := name_of(node.func)) not in WITH_STATUS:
            return node
        args = [ast.Constant(name), node.func, *node.args]
        return ast.Call(self._method("call"), args, node.keywords)

    def _method(self, name: str) -> ast.expr:
        return ast.Attribute(load(self.catcher), name, ast.Load())
