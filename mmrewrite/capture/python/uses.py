"""Read from the source what becomes of the value that a frame is computing.

A value that reaches only a log, a warning or an error can't change the model's results.
"""

from __future__ import annotations

import ast
import dis
import enum
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from mmrewrite.capture.python.model_code import (
    frames_from,
    is_model_file,
    last_name,
    parsed,
    source_of,
)

_REPORTERS = re.compile(
    r"(^|_)(p?print|log|warn|warning|info|debug|error|assert|check)(_[a-z]|$)"
    r"|^(exception|critical|echo|record_function|range_push|add_text|set_description|set_postfix)$"
)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LITERALS = (ast.Constant, ast.JoinedStr, ast.List)
_BY_NAME = ("getattr", "hasattr", "setattr")


class _Use(enum.IntEnum):
    MESSAGE = 0
    RETURNED = 1
    OTHER = 2


def only_reports(frame: FrameType) -> bool:
    """Whether the expression that `frame` is running decides no more than a message or an error."""
    is_handed_up = True
    for each in frames_from(frame):
        is_models = is_model_file(each.f_code.co_filename)
        if is_models or each is frame:
            use, is_in_message = _use_at(source_of(each), each.f_code, each.f_lasti)
            if is_in_message or (is_handed_up and use is _Use.MESSAGE):
                return True
            is_handed_up &= use is _Use.RETURNED or not is_models
    return False


def is_cache_key(frame: FrameType) -> bool:
    """Whether the running expression is a key that is looked up only where it is also stored.

    A key that differs from eager PyTorch's then misses, and the value is computed.
    """
    parents = parsed(source_of(frame))
    node = _node_at(parents, frame.f_code, frame.f_lasti)
    statement = next((n for n in _outwards(parents, node) if isinstance(n, ast.stmt)), None)
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]):
            reads = _Uses(parents).reads(name, statement)
            keys = [n for n in reads if not are_messages([n], parents)]
            tables = [_table_of(key, parents[key]) for key in keys]
            return len({table for table, _ in tables}) == 1 and any(stores for _, stores in tables)
    return False


def makes_text(frame: FrameType) -> bool:
    """Whether the running expression is a call of `str`, an f-string or their like."""
    node = _node_at(parsed(source_of(frame)), frame.f_code, frame.f_lasti)
    return isinstance(node, ast.FormattedValue) or _is_text(node)


def reads_a_table(frame: FrameType) -> bool:
    """Whether the running expression looks a key up in something that its function never fills."""
    parents = parsed(source_of(frame))
    match node := _node_at(parents, frame.f_code, frame.f_lasti):
        case ast.Subscript(table) | ast.Compare(comparators=[table]):
            pass
        case ast.Call(func=ast.Attribute(value=table, attr="get")):
            pass
        case _:
            return False
    function = next((n for n in _outwards(parents, node) if isinstance(n, _FUNCTIONS)), None)
    stores = (n for n in _nodes_in(function) if isinstance(n, ast.Subscript) and not _is_read(n))
    return all(ast.unparse(store.value) != ast.unparse(table) for store in stores)


def _table_of(key: ast.AST, parent: ast.AST) -> tuple[str, bool]:
    """The text of what `key` is looked up in or compared with, and whether it is stored there."""
    match parent:
        case ast.Subscript(value=table, ctx=context) if parent.slice is key:
            return ast.unparse(table), isinstance(context, ast.Store)
        case ast.Compare(left=left, comparators=[right]):
            return ast.unparse(right if left is key else left), False
        case ast.Assign(targets=[ast.Attribute() as table]):
            return ast.unparse(table), True
        case ast.Call(func=ast.Name(id=name), args=[table, *_]) if name in _BY_NAME:
            return ast.unparse(table), name == "setattr"
        case ast.Call(func=ast.Attribute(value=table, attr=name)):
            return ast.unparse(table), name in ("setdefault", "register_buffer")
    return "", False


def is_tested_by_identity(frame: FrameType) -> bool:
    """Whether the running expression's value meets `is True` or `case False`, or their like."""
    parents = parsed(source_of(frame))
    node = _node_at(parents, frame.f_code, frame.f_lasti)
    match parents.get(node):
        case ast.Assign(targets=[ast.Name(id=name)]):
            values = list(_Uses(parents).reads(name, node))
        case _:
            values = [node]
    return any(_is_identity_test(parents.get(value)) for value in values)


def _is_identity_test(node: Any) -> bool:
    match node:
        case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(value=bool())]):
            return True
        case ast.Match(cases=cases):
            patterns = (part for case in cases for part in ast.walk(case.pattern))
            return any(isinstance(p, ast.MatchSingleton) and p.value is not None for p in patterns)
    return False


def are_messages(statements: Iterable[ast.AST], parents: dict[ast.AST, Any]) -> bool:
    """Whether leaving `statements` out would lose no more than messages and errors."""
    return _Uses(parents).of_block(statements) is _Use.MESSAGE


@functools.lru_cache(maxsize=1024)
def _use_at(source: str, code: CodeType, offset: int) -> tuple[_Use, bool]:
    """An instruction's use, and whether it is a part of an `assert`, `raise` or reporting call."""
    parents = parsed(source)
    if (node := _node_at(parents, code, offset)) is None:
        return _use_without_source(code, offset), False
    around = list(itertools.takewhile(_is_in_same_frame, _outwards(parents, parents[node])))
    is_in_message = any(
        isinstance(n, (ast.Assert, ast.Raise)) or _is_reporting_call(n, parents) for n in around
    )
    use = _Uses(parents).of(node) if code.co_name != "<lambda>" else _Use.RETURNED
    return use, is_in_message


def _is_in_same_frame(node: ast.AST) -> bool:
    return not isinstance(node, (*_FUNCTIONS, ast.Lambda))


def _use_without_source(code: CodeType, offset: int) -> _Use:
    """Code that was typed at a prompt is judged by the names on its line."""
    line = _position(code, offset)[0]
    steps = [i for i in dis.get_instructions(code) if i.positions and i.positions.lineno == line]
    names = [i.argval for i in steps if i.opcode in dis.hasname]
    kinds = {i.opname for i in steps}
    if "RAISE_VARARGS" in kinds or ("POP_TOP" in kinds and any(map(_REPORTERS.search, names))):
        return _Use.MESSAGE
    return _Use.RETURNED if "RETURN_VALUE" in kinds or code.co_name[0] == "<" else _Use.OTHER


def _position(code: CodeType, offset: int) -> Any:
    return next(itertools.islice(code.co_positions(), offset // 2, None))


def _node_at(parents: dict[ast.AST, Any], code: CodeType, offset: int) -> Any:
    """The innermost node that spans an instruction. `parents` lists outer nodes first."""
    line, last_line, column, last_column = _position(code, offset)
    nodes = (n for n in reversed(parents) if isinstance(n, (ast.expr, ast.stmt)))
    if column is None:  # Python was told to keep no columns
        nodes = (n for n in nodes if isinstance(n, ast.stmt))
        last_line, column, last_column = line, 2**30, 0
    start, end = (line or 0, column), (last_line or 0, last_column)
    inside = (n for n in nodes if (n.lineno, n.col_offset) <= start)
    return next((n for n in inside if end <= (n.end_lineno, n.end_col_offset)), None)


def _outwards(parents: dict[ast.AST, Any], node: Any) -> Iterator[Any]:
    while node is not None:
        yield node
        node = parents.get(node)


def _is_reporting_call(node: ast.AST, parents: dict[ast.AST, Any]) -> bool:
    """Whether `node` is a call such as `logger.info(...)`, whose result is dropped."""
    if not isinstance(node, ast.Call) or not isinstance(parents[node], (ast.Expr, ast.withitem)):
        return False
    name = last_name(node.func)
    is_written = name == "write" and len(node.args) == 1 and _is_text(node.args[0])
    return is_written or (bool(_REPORTERS.search(name)) and not name.endswith("_"))


def _is_text(node: ast.AST) -> bool:
    match node:
        case ast.JoinedStr() | ast.Constant(value=str()):
            return True
        case ast.BinOp(left=left):
            return _is_text(left)
        case ast.Call(func=function):
            return last_name(function) in ("str", "repr", "format", "join")
    return False


class _Uses:
    """Follows one value through the variables, attributes and functions of its file."""

    def __init__(self, parents: dict[ast.AST, Any]):
        self.parents = parents
        self._known: dict[ast.AST, _Use] = {}

    def of(self, node: ast.AST) -> _Use:
        if node not in self._known:
            self._known[node] = _Use.MESSAGE  # a value that flows back here gains no use by it
            self._known[node] = self._of(node)
        return self._known[node]

    def _of(self, node: ast.AST) -> _Use:
        while not isinstance(node, ast.stmt):
            parent = self.parents[node]
            if _is_reporting_call(node, self.parents) or self._is_only_reported(node, parent):
                return _Use.MESSAGE
            if target := self._paired_target(node, parent):
                return self._of_target(target)
            node = parent
        return self._of_statement(node)

    def _paired_target(self, node: Any, parent: ast.AST) -> ast.expr | None:
        """In `a, b = x, y`, what `node` is assigned to."""
        match self.parents.get(parent):
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if node in values:
                if not any(isinstance(each, ast.Starred) for each in (*targets, *values)):
                    return dict(zip(values, targets, strict=False)).get(node)
        return None

    def of_block(self, statements: Iterable[ast.AST]) -> _Use:
        """An early `return` also skips what follows it, so it counts as another use."""
        is_silent = all(self.of(statement) is _Use.MESSAGE for statement in statements)
        return _Use.MESSAGE if is_silent else _Use.OTHER

    def _of_statement(self, node: ast.stmt) -> _Use:
        match node:
            case ast.Assert() | ast.Raise() | ast.Pass():
                return _Use.MESSAGE
            case ast.Return():
                return _Use.RETURNED
            case ast.If(body=body, orelse=orelse):
                return _Use.MESSAGE if _decides_an_error(node) else self.of_block(body + orelse)
            case ast.For(target=target, body=body, orelse=orelse):
                return max(self.of_block(body + orelse), self._of_target(target))
            case ast.Assign(targets=targets, value=value):
                return max(self._of_target(target, value) for target in targets)
            case ast.AnnAssign(target=target, value=value):
                return self._of_target(target, value)
            case ast.AugAssign(target=target, value=value):
                return self._of_growing(target, value)
            case ast.Expr(value=call) if _is_reporting_call(call, self.parents):
                return _Use.MESSAGE
            case ast.Expr(ast.Call(ast.Attribute(value=target, attr="append"), [value])):
                return self._of_growing(target, value)
        return _Use.OTHER

    def _of_growing(self, target: ast.expr, value: ast.expr) -> _Use:
        """Writing into a variable is safe only if nothing else can hold its object."""
        if isinstance(target, ast.Name) and not _is_text(value):
            stores = self._names(target.id, target, ast.Store)
            made = [p for n in stores if not isinstance(p := self.parents[n], ast.AugAssign)]
            if not made or not all(isinstance(getattr(p, "value", None), _LITERALS) for p in made):
                return _Use.OTHER
        return self._of_target(target, value)

    def _of_target(self, target: ast.expr, value: ast.expr | None = None) -> _Use:
        match target:
            case ast.Tuple(elts=items):
                return max(map(self._of_target, items), default=_Use.MESSAGE)
            case ast.Name(id=name) if self._is_local(name, target):
                return max(map(self.of, self.reads(name, target)), default=_Use.MESSAGE)
            case ast.Attribute(attr=name) | ast.Name(id=name) if value and _is_text(value):
                reads = (n for n in self.parents if last_name(n) == name and _is_read(n))
                return self.of_block(reads)
        return _Use.OTHER

    def _is_only_reported(self, node: ast.AST, call: ast.AST) -> bool:
        """Whether `node` is an argument that a function of this file puts only into messages."""
        if not isinstance(call, ast.Call) or node is call.func or isinstance(node, ast.Starred):
            return False
        name = last_name(call.func)
        callees = [function for function in self._functions if function.name == name]
        return bool(callees) and all(self._reports(callee, call, node) for callee in callees)

    @functools.cached_property
    def _functions(self) -> list[Any]:
        return [node for node in self.parents if isinstance(node, _FUNCTIONS)]

    def _reports(self, callee: Any, call: ast.Call, argument: Any) -> bool:
        names = [each.arg for each in (*callee.args.posonlyargs, *callee.args.args)]
        names = names[1:] if names[:1] in (["self"], ["cls"]) else names
        if isinstance(argument, ast.keyword):
            known = [*names, *(each.arg for each in callee.args.kwonlyargs)]
            name = argument.arg if argument.arg in known else None
        else:
            name = dict(zip(call.args, names, strict=False)).get(argument)
        reads = list(self.reads(name, callee)) if name else []
        return bool(reads) and self.of_block(reads) is _Use.MESSAGE

    def reads(self, name: str, near: ast.AST) -> Iterator[ast.Name]:
        """The reads of a variable, in the function that `near` is in."""
        return self._names(name, near, ast.Load)

    def _names(self, name: str, near: ast.AST, context: type) -> Iterator[ast.Name]:
        names = (n for n in _nodes_in(self._function_of(near)) if isinstance(n, ast.Name))
        return (n for n in names if n.id == name and isinstance(n.ctx, context))

    def _function_of(self, node: ast.AST) -> Any:
        return next((n for n in _outwards(self.parents, node) if isinstance(n, _FUNCTIONS)), None)

    def _is_local(self, name: str, near: ast.AST) -> bool:
        function = self._function_of(near)
        if function is None or not any(self._names(name, near, ast.Store)):
            return False
        shared = (n for n in _nodes_in(function) if isinstance(n, (ast.Global, ast.Nonlocal)))
        return all(name not in declaration.names for declaration in shared)


@functools.lru_cache(maxsize=64)
def _nodes_in(function: ast.AST | None) -> list[ast.AST]:
    return list(ast.walk(function)) if function else []


def _is_read(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def _decides_an_error(branch: ast.If) -> bool:
    """Whether one side always raises, so that the model has a result only on the other."""
    raising = [s for s in (branch.body, branch.orelse) if s and isinstance(s[-1], ast.Raise)]
    leaves = (ast.Return, ast.Break, ast.Continue)
    escapes = any(isinstance(node, leaves) for node in ast.walk(branch))
    return any(len(side) == 1 or not escapes for side in raising)
