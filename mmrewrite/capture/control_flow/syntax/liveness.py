"""Which variables may still be read. Only those have to agree where two paths join."""

from __future__ import annotations

import ast

from mmrewrite.capture.control_flow.syntax.jumps import stop_flag
from mmrewrite.capture.control_flow.syntax.nodes import (
    LOOPS,
    Block,
    blocks_of,
    bound_names,
    read_names,
)


def live_at_joins(body: Block) -> dict[ast.stmt, set[str]]:
    """Map each statement to what is live after it; a loop, to what is live between its steps.

    `body` has had its jumps lowered.
    """
    joins: dict[ast.stmt, set[str]] = {}
    _before_block(body, set(), joins)
    return joins


def _before_block(block: Block, live: set[str], joins: dict[ast.stmt, set[str]]) -> set[str]:
    for statement in reversed(block):
        live = _before(statement, live, joins)
    return live


def _before(statement: ast.stmt, live: set[str], joins: dict[ast.stmt, set[str]]) -> set[str]:
    joins[statement] = live
    if isinstance(statement, ast.If):
        sides = (_before_block(side, live, joins) for side in blocks_of(statement))
        return read_names([statement.test]).union(*sides)
    if isinstance(statement, LOOPS):
        return _before_loop(statement, live, joins)
    if isinstance(statement, ast.With):
        return _before_block(statement.body, live, joins) | read_names(statement.items)
    if blocks := blocks_of(statement):  # any part of `try` or `match` may follow any other
        live = live | read_names([statement])
        for block in blocks:
            for inner in block:
                _before(inner, live, joins)
        return live
    overwritten = bound_names(statement.targets) if isinstance(statement, ast.Assign) else set()
    return (live - overwritten) | read_names([statement])


def _before_loop(
    loop: ast.For | ast.While, after: set[str], joins: dict[ast.stmt, set[str]]
) -> set[str]:
    head = [loop.test] if isinstance(loop, ast.While) else [loop.target]
    live = after | read_names(head) | {stop_flag(loop) or ""}
    live |= _before_block(loop.body, live, joins) - bound_names(head)
    _before_block(loop.body, live, joins)  # now with what the next step reads
    joins[loop] = live
    return live | read_names([loop.iter] if isinstance(loop, ast.For) else [])
