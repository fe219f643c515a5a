"""Replace `return`, `break` and `continue` with flags, so that any block can be a function."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Collection, Sequence

from mmrewrite.capture.control_flow.syntax.nodes import (
    FUNCTIONS,
    LOOPS,
    Block,
    assign,
    blocks_of,
    contains,
    ends_in,
    in_scope,
    load,
    only_raises,
    placed,
)

RESULT, RETURNED = "_result", "_returned"
_ENDLESS = r"True|1|(itertools\.)?count\(.*\)"
_JUMPS = (ast.Return, ast.Break, ast.Continue)


def stop_flag(loop: ast.stmt) -> str | None:
    """The variable that ends a loop early, once its jumps are lowered."""
    return getattr(loop, "stop_flag", None)


def lower_jumps(body: Block) -> Block:
    """Return a function's body with flags for its jumps, and at most one final `return`."""
    inner = body[:-1] if isinstance(body[-1], ast.Return) else body
    if not contains(inner, ast.Return):
        return [*_lower(inner, ()), *body[len(inner) :]]
    last = body[-1]
    if not ends_in(body, ast.Return, ast.Raise) and not _is_endless(last):
        body = [*body, placed(ast.Return(None), last)]
    return [
        assign(RETURNED, False, body[0]),
        *_lower(body, ()),
        placed(ast.Return(load(RESULT)), last),
    ]


def _is_endless(statement: ast.stmt) -> bool:
    if not isinstance(statement, LOOPS):
        return False
    head = statement.iter if isinstance(statement, ast.For) else statement.test
    forever = re.fullmatch(_ENDLESS, ast.unparse(head)) is not None
    return forever and not _jumps_of_loop(statement, ast.Break)


def _jumps_of_loop(loop: ast.stmt, *kinds: type) -> bool:
    return any(_leaves(statement, kinds) for statement in blocks_of(loop)[0])


def _leaves(statement: ast.stmt, kinds: tuple[type, ...] = _JUMPS) -> bool:
    """Whether a jump of one of `kinds` may skip what follows `statement`."""
    if isinstance(statement, LOOPS):
        returns = ast.Return in kinds and contains(statement.body, ast.Return)
        return returns or any(_leaves(inner, kinds) for inner in statement.orelse)
    inner = (item for block in blocks_of(statement) for item in block)
    return isinstance(statement, kinds) or any(_leaves(item, kinds) for item in inner)


def _lower(block: Block, loops: Sequence[int]) -> Block:
    """`loops` are the lines of the loops around `block`."""
    lowered: Block = []
    for index, statement in enumerate(block):
        if isinstance(statement, _JUMPS):
            return lowered + _flags(statement, loops)
        rest, leaves = block[index + 1 :], _leaves(statement)
        if leaves and isinstance(statement, ast.If):
            for side, other in (
                (statement.body, statement.orelse),
                (statement.orelse, statement.body),
            ):
                if ends_in(side, *_JUMPS, ast.Raise):
                    other += rest
                    rest = []
        lowered += _lower_inside(statement, loops)
        if leaves:
            return lowered + _unless(_skip_flag(loops), _lower(rest, loops))
    return lowered


def _lower_inside(statement: ast.stmt, loops: Sequence[int]) -> Block:
    if isinstance(statement, LOOPS):
        return _lower_loop(statement, loops)
    skips_else = isinstance(statement, ast.Try) and any(map(_leaves, statement.body))
    for block in blocks_of(statement):
        block[:] = _lower(block, loops)
    if skips_else and isinstance(statement, ast.Try):
        statement.orelse = _unless(_skip_flag(loops), statement.orelse)
    return [statement]


def _lower_loop(loop: ast.For | ast.While, outer: Sequence[int]) -> Block:
    stops, skips = _jumps_of_loop(loop, ast.Break, ast.Return), _jumps_of_loop(loop, *_JUMPS)
    loops, flag = (*outer, loop.lineno), f"_stopped_{loop.lineno}"
    loop.body = [assign(_skip_flag(loops), False, loop)] * skips + _lower(loop.body, loops)
    after, loop.orelse = _lower(loop.orelse, outer), []
    if not stops:
        return [loop, *after]
    vars(loop)["stop_flag"] = flag
    return [assign(flag, False, loop), loop, *_unless(flag, after)]


def _skip_flag(loops: Sequence[int]) -> str:
    return f"_skipped_{loops[-1]}" if loops else RETURNED


def _flags(jump: ast.stmt, loops: Sequence[int]) -> Block:
    left = loops if isinstance(jump, ast.Return) else loops[-1:]
    names = [f"_skipped_{line}" for line in left]
    names += [] if isinstance(jump, ast.Continue) else [f"_stopped_{line}" for line in left]
    if not isinstance(jump, ast.Return):
        return [assign(name, True, jump) for name in names]
    return [assign(RESULT, jump.value, jump), *(assign(n, True, jump) for n in (RETURNED, *names))]


def _unless(flag: str, block: Block) -> Block:
    test = ast.UnaryOp(ast.Not(), load(flag))
    return [placed(ast.If(test, block, []), block[0])] if block else []


def continue_in_branches(block: Block, lines: Collection[int]) -> Block:
    """Copy what follows the branches at `lines` into both of their sides.

    Then their variables need no common form, since only the later results are joined.
    """
    for index, statement in enumerate(block):
        inner = (n.lineno for n in in_scope([statement]) if isinstance(n, ast.stmt))
        if isinstance(statement, FUNCTIONS) or not any(line in lines for line in inner):
            continue
        block[index] = statement = _as_if(statement)
        if isinstance(statement, ast.If):
            for side in (statement.body, statement.orelse):
                if not only_raises(side) and not ends_in(side, *_JUMPS):
                    side += copy.deepcopy(block[index + 1 :])
            del block[index + 1 :]
        for inside in blocks_of(statement):
            continue_in_branches(inside, lines)
    return block


def _as_if(statement: ast.stmt) -> ast.stmt:
    """`x = a if c else b` as a statement with two sides."""
    value = getattr(statement, "value", None)
    if not isinstance(value, ast.IfExp):
        return statement
    sides = [copy.deepcopy(statement), copy.deepcopy(statement)]
    vars(sides[0])["value"], vars(sides[1])["value"] = value.body, value.orelse
    return placed(ast.If(value.test, sides[:1], sides[1:]), statement)
