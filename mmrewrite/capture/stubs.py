"""Stand in for a statement that can't be captured, with what it gave on the example.

A capture with such stubs is of no use as a file. It shows what else is in the way.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import FrameType, FunctionType

import torch
from torch.utils import _pytree as pytree

from mmrewrite.capture.control_flow.graph_breaks import GraphBreak
from mmrewrite.capture.locations import Line, is_library
from mmrewrite.rewriters.interception import TABLE, redirect
from mmrewrite.rewriters.sites import site_of
from mmrewrite.source import compile_function, function_tree

_RESULT = "return"


@contextlib.contextmanager
def finding_functions(lines: Collection[Line], found: dict[Line, FunctionType]) -> Iterator[None]:
    """Fill `found` with the function that holds each line, of those that run in the block."""
    frames: dict[Line, FrameType] = {}
    files = {line.file for line in lines if not is_library(line.file)}

    def watch(frame: FrameType, event: str, _: object) -> None:
        code = frame.f_code
        if event == "call" and code.co_filename in files and not code.co_name.startswith("<"):
            last = max(number or 0 for *_, number in code.co_lines())
            for line in lines:
                if line.file == code.co_filename and code.co_firstlineno <= line.number <= last:
                    frames[line] = frame

    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(previous)
    for line, frame in frames.items():
        function = GraphBreak(frame, line.number).function()
        if function and not inspect.isgeneratorfunction(function):
            found[line] = function


class _Stub:
    """One statement. The rewritten function calls `enter` and `keep`, or else `replay`."""

    def __init__(self, statements: Sequence[ast.stmt]):
        """`statements` are it and the rest of its function. If it may return, it stands for all."""
        self.returns = any(isinstance(node, ast.Return) for node in _own_nodes(statements[0]))
        covered = statements if self.returns else statements[:1]
        names = [n for each in covered for n in _own_nodes(each) if isinstance(n, ast.Name)]
        self.read = {name.id for name in names if isinstance(name.ctx, ast.Load)}
        self._stored = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        self.results: list[dict[str, object]] = []
        self.calls = 0

    def enter(self, scope: Mapping[str, object]) -> None:
        self.read &= scope.keys()

    def keep(self, scope: Mapping[str, object]) -> None:
        changed = {name for name in self.read if type(scope.get(name)) in (list, dict, set)}
        self.results.append(_cloned({n: scope[n] for n in (self._stored | changed) & scope.keys()}))

    def keep_result(self, result: object) -> object:
        self.results.append(_cloned({_RESULT: result}))
        return result

    def replay(self, *read: object) -> dict[str, object]:
        for tensor in filter(torch.is_tensor, pytree.tree_leaves(read)):
            torch.ops.aten._assert_async.msg(tensor, "")  # or what computes it would be dead code
        self.calls += 1
        return _cloned(self.results[min(self.calls, len(self.results)) - 1])

    def recorded(self, name: str, rest: list[ast.stmt]) -> list[ast.stmt]:
        """Return the statement and those after it, with calls that keep its results."""
        enter = _at(rest[0], f"{name}.enter(locals())")
        if not self.returns:
            return [enter, rest[0], _at(rest[0], f"{name}.keep(locals())"), *rest[1:]]
        rest = [*rest, _at(rest[-1], "return")]
        for node in [node for statement in rest for node in _own_nodes(statement)]:
            if isinstance(node, ast.Return):
                keep = ast.Attribute(ast.Name(name), "keep_result")
                node.value = ast.Call(keep, [node.value or ast.Constant(None)], [])
        return [enter, *rest]

    def replaced(self, name: str, rest: list[ast.stmt]) -> list[ast.stmt]:
        """Return the statements, with a call that gives the kept results in place of the first."""
        call = f"{name}.replay({', '.join(sorted(self.read))})"
        if not self.results:
            return rest
        if self.returns:
            return [_at(rest[0], f"return {call}[{_RESULT!r}]")]
        names = sorted(set.intersection(*map(set, self.results)))
        return [_at(rest[0], f"[{', '.join(names)}] = map({call}.get, {names})"), *rest[1:]]


class Stubs:
    """Stubs for the statements at some lines. Run the model under `recording`, then `replaying`.

    A statement is one of its function's own body, with all that is nested in it.
    """

    def __init__(self, functions: Mapping[Line, FunctionType]):
        self._stubs: dict[FunctionType, dict[int, _Stub]] = {}
        for line, function in functions.items():
            body = function_tree(function).body
            for index, statement in enumerate(body):
                if statement.lineno <= line.number <= (statement.end_lineno or 0):
                    self._stubs.setdefault(function, {})[index] = _Stub(body[index:])

    def __len__(self) -> int:
        return sum(map(len, self._stubs.values()))

    def recording(self) -> AbstractContextManager[None]:
        """Return a block in which the statements run, and their results are kept."""
        return self._rewritten(_Stub.recorded)

    def replaying(self) -> AbstractContextManager[None]:
        """Return a block in which the statements give the kept results, in turn."""
        return self._rewritten(_Stub.replaced)

    def rewind(self, *_: object) -> None:
        """Start again at the first results, for a new call of the model."""
        for stubs in self._stubs.values():
            for stub in stubs.values():
                stub.calls = 0

    @contextlib.contextmanager
    def _rewritten(
        self, edit: Callable[[_Stub, str, list[ast.stmt]], list[ast.stmt]]
    ) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for origin, stubs in self._stubs.items():
                tree, names = function_tree(origin), {}
                for index in sorted(stubs, reverse=True):
                    names[name := f"_mmrewrite_stub_{index}"] = stubs[index]
                    tree.body[index:] = edit(stubs[index], name, tree.body[index:])
                if (site := site_of(origin)).key not in TABLE.get():  # else a rule has it
                    function = compile_function(tree, origin, names)
                    redirect(undo, site, lambda _, new=function: new)  # type: ignore[misc]
            yield


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Walk a tree, but not the functions and classes that it defines."""
    yield node
    if not isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.Lambda)):
        for child in ast.iter_child_nodes(node):
            yield from _own_nodes(child)


def _at(statement: ast.stmt, text: str) -> ast.stmt:
    return ast.copy_location(ast.parse(text).body[0], statement)


def _cloned(values: dict[str, object]) -> dict[str, object]:
    return pytree.tree_map_only(torch.Tensor, torch.clone, values)  # type: ignore[no-any-return]
