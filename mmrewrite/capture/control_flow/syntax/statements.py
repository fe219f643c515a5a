"""Rewrite `if`, `for`, `while` and `assert` as calls that take their blocks as functions."""

from __future__ import annotations

import ast
from collections.abc import Collection
from dataclasses import dataclass

from mmrewrite.capture.control_flow.syntax import nodes
from mmrewrite.capture.control_flow.syntax.expressions import Expressions
from mmrewrite.capture.control_flow.syntax.jumps import (
    continue_in_branches,
    lower_jumps,
    stop_flag,
)
from mmrewrite.capture.control_flow.syntax.liveness import live_at_joins
from mmrewrite.capture.control_flow.syntax.nodes import (
    Block,
    bound_names,
    call,
    deferred,
    load,
    placed,
)
from mmrewrite.capture.control_flow.syntax.results import is_result, through_variables
from mmrewrite.source import SourceError

_OBSTACLES = {
    ast.Yield: "yield",
    ast.YieldFrom: "yield",
    ast.Await: "await",
    ast.Global: "global",
}
_INTROSPECTION = {"locals", "eval", "exec"}


@dataclass(frozen=True)
class Request:
    """What is known about a function that is to be converted.

    `lines` have stopped a capture. The sides of the branches at `unjoined` could not be joined.
    `shadowed` are the builtins that its module or closure gives another meaning. The calls at
    `wants_bool` need a plain bool. If it `splits`, a value may have another form on each path,
    and so may the results of the calls at `receives`.
    """

    lines: frozenset[int] = frozenset()
    unjoined: frozenset[int] = frozenset()
    shadowed: frozenset[str] = frozenset()
    wants_bool: frozenset[int] = frozenset()
    splits: bool = False
    receives: frozenset[int] = frozenset()


def convert(tree: ast.FunctionDef, request: Request) -> None:
    """Edit `tree` in place. Where no value is symbolic, it does just what it did before."""
    for node in nodes.in_scope(tree.body):
        word = _OBSTACLES.get(type(node))
        if word or (isinstance(node, ast.Name) and node.id in _INTROSPECTION):
            word = word or ast.unparse(node)
            raise SourceError(
                f"control flow isn't converted in a function that uses {word}. "
                "Move the branch or loop to a function of its own"
            )
    has_docstring = ast.get_docstring(tree) is not None and len(tree.body) > 1
    shared = [node for node in nodes.in_scope(tree.body) if isinstance(node, ast.Nonlocal)]
    outer = {name for node in shared for name in node.names}
    body = lower_jumps(continue_in_branches(tree.body[has_docstring:], request.unjoined))
    body = through_variables(body, request.receives) if request.splits else body
    parameters = [node.arg for node in ast.walk(tree.args) if isinstance(node, ast.arg)]
    shadowed = {*request.shadowed, *parameters, *bound_names(body)}
    receiver = parameters[0] if parameters else None
    expressions = Expressions(shadowed, request.lines, request.wants_bool, receiver)
    closures = [node for node in nodes.in_scope(body) if isinstance(node, nodes.FUNCTIONS)]
    variables = bound_names(body) - outer - set(parameters)
    always_live = outer | nodes.read_names(closures)
    body = _Statements(expressions, body, always_live, request.splits).block(body)
    declarations = [  # `nonlocal` needs a variable to refer to
        placed(ast.AnnAssign(ast.Name(name, ast.Store()), load("object"), None, 1), tree)
        for name in sorted(variables - bound_names(body))
    ]
    tree.body[has_docstring:] = [*shared, *declarations, *body]


def _head(node: ast.stmt) -> list[ast.AST]:
    """What a statement evaluates before its blocks. A `while` does that with every step."""
    if isinstance(node, ast.While) or is_result(node):
        return []
    if isinstance(node, ast.With):
        return [*node.items]
    if isinstance(node, ast.For):
        return [node.target, node.iter]
    return [node.test] if isinstance(node, ast.If) else [node]


def _split(names: Collection[str], run: ast.FunctionDef, **listed: Collection[str]) -> ast.Call:
    options = {key: ast.Constant(" ".join(sorted(item))) for key, item in listed.items() if item}
    variables = deferred(ast.Tuple([load(name) for name in sorted(names)], ast.Load()))
    return call("split", variables, load(run.name), **options)


class _Statements:
    def __init__(self, expressions: Expressions, body: Block, always_live: set[str], splits: bool):
        self.expressions, self.always_live, self.splits = expressions, always_live, splits
        self.live = live_at_joins(body)

    def block(self, block: Block) -> Block:
        return [new for statement in block for new in self.for_each_form(statement)]

    def for_each_form(self, node: ast.stmt) -> Block:
        """Have a statement run for each form of what it reads, if that may have several."""
        names = self.read_by(_head(node))
        if not names:
            return self.statement(node)
        assigned = bound_names([node])
        dead = {*assigned, *names} - self.live[node] - self.always_live
        run = self.function(f"_line_{node.lineno}", [], node, binds=assigned)
        run.body[-1:] = self.statement(node)
        result = _split(names, run, unused=dead, assigned=assigned & names)
        return [run, placed(ast.Expr(result), node)]

    def read_by(self, parts: list[ast.AST]) -> set[str]:
        return nodes.read_names(parts) if self.splits else set()

    def statement(self, node: ast.stmt) -> Block:
        if isinstance(node, ast.If):
            return self.branch(node)
        if isinstance(node, nodes.LOOPS):
            return self.loop(node)
        if isinstance(node, ast.Assert):
            node.test = call("expect", self.expressions.test(node.test), ast.Constant(True))
            return [node]
        if isinstance(node, ast.Nonlocal):
            return [placed(ast.Pass(), node)]
        if isinstance(node, ast.AnnAssign):  # a nonlocal variable can't be annotated
            node = placed(ast.Assign([node.target], node.value) if node.value else ast.Pass(), node)
        blocks = [(block, self.block(block)) for block in nodes.blocks_of(node)]
        for block, _ in blocks:
            block.clear()
        self.expressions.visit(node)
        for block, converted in blocks:
            block += converted
        return [node]

    def branch(self, node: ast.If) -> Block:
        test = self.expressions.test(node.test)
        if nodes.only_raises(node.body) or nodes.only_raises(node.orelse):
            node.test = call("expect", test, ast.Constant(not nodes.only_raises(node.body)))
            node.body, node.orelse = self.block(node.body), self.block(node.orelse)
            return [node]
        unused = self.unused(node, [*node.body, *node.orelse])
        sides = [self.function(f"_then_{node.lineno}", node.body, node)]
        if node.orelse:
            sides.append(self.function(f"_else_{node.lineno}", node.orelse, node))
        result = call("branch", test, *(load(side.name) for side in sides), **unused)
        return [*sides, placed(ast.Expr(result), node)]

    def loop(self, node: ast.For | ast.While) -> Block:
        name, flag = f"_step_{node.lineno}", stop_flag(node)
        options: dict[str, ast.expr] = {"stopped": deferred(load(flag))} if flag else {}
        if isinstance(node, ast.For):
            body = [placed(ast.Assign([node.target], load("_item")), node), *node.body]
            self.live[body[0]] = self.live[node] | bound_names(body[:1]) | nodes.read_names(body)
            options |= self.unused(node, body)
            functions = [self.function(name, body, node, "_item")]
            result = call("for_", self.expressions.value(node.iter), load(name), **options)
        else:
            options |= self.unused(node, [node.test, *node.body])
            names, assigned = self.read_by([node.test]), bound_names([node.test])
            test = self.function(f"_test_{node.lineno}", [], node, binds=assigned)
            test.body[-1] = placed(ast.Return(self.expressions.test(node.test)), node)
            functions = [test, self.function(name, node.body, node)]
            condition: ast.expr = load(test.name)
            if names:
                vars(test.body[-1])["value"] = call("bool_", vars(test.body[-1])["value"])
                condition = deferred(_split(names, test, assigned=assigned & names))
            result = call("while_", condition, load(name), **options)
        return [*functions, placed(ast.Expr(result), node)]

    def unused(self, node: ast.stmt, inside: list[ast.AST] | Block) -> dict[str, ast.expr]:
        names = sorted(bound_names(inside) - self.live[node] - self.always_live)
        return {"unused": ast.Constant(" ".join(names))} if names else {}

    def function(
        self, name: str, block: Block, like: ast.stmt, *parameters: str, binds: Collection[str] = ()
    ) -> ast.FunctionDef:
        names = sorted({*bound_names(block), *binds})
        body = [*([ast.Nonlocal(names)] if names else []), *(self.block(block) or [ast.Pass()])]
        return placed(ast.FunctionDef(name, nodes.signature(*parameters), body, []), like)  # type: ignore[no-any-return]
