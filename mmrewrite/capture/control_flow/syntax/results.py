"""Pass results through variables, where a value may have another form on each path."""

from __future__ import annotations

import ast
from collections.abc import Collection

from mmrewrite.capture.control_flow.syntax.jumps import RESULT
from mmrewrite.capture.control_flow.syntax.nodes import Block, assign, blocks_of, load, placed

_VALUE = "_value"


def is_received(call: ast.Call) -> bool:
    """Whether `through_variables` has marked this call."""
    return hasattr(call, "is_received")


def takes_a_result(statement: ast.AST, lines: Collection[int]) -> bool:
    """Whether a statement at one of `lines` is a call, or assigns the result of one."""
    if not isinstance(statement, (ast.Assign, ast.Expr)):
        return False
    is_there = any(statement.lineno <= line <= (statement.end_lineno or 0) for line in lines)
    return is_there and isinstance(statement.value, ast.Call)


def through_variables(block: Block, lines: Collection[int]) -> Block:
    """Put what a function returns, and what its calls at `lines` return, in a variable first."""
    result: Block = []
    for statement in block:
        for inner in blocks_of(statement):
            inner[:] = through_variables(inner, lines)
        value = getattr(statement, "value", None)
        if isinstance(statement, ast.Return) and value and not is_result(statement):
            result += through_variables([assign(RESULT, value, statement)], lines)
            statement = placed(ast.Return(load(RESULT)), statement)
        elif value and takes_a_result(statement, lines):
            value.is_received = True
            if isinstance(statement, ast.Assign):
                result.append(assign(_VALUE, value, statement))
                statement = placed(ast.Assign(statement.targets, load(_VALUE)), statement)
        result.append(statement)
    return result


def is_result(statement: ast.stmt) -> bool:
    """Whether a statement returns the variable that holds the function's result."""
    return isinstance(statement, ast.Return) and getattr(statement.value, "id", None) == RESULT
