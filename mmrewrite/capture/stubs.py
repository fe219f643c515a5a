"""Stand in for a statement that can't be captured, with what it gave on the example.

A capture with such stubs is of no use as a file. It shows what else is in the way.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from types import FrameType, FunctionType

import torch
from torch.utils import _pytree as pytree

from mmrewrite.capture.control_flow.graph_breaks import GraphBreak
from mmrewrite.capture.locations import Line, is_library
from mmrewrite.rewriters.interception import TABLE, redirect
from mmrewrite.rewriters.sites import site_of
from mmrewrite.source import compile_function, function_tree

_STUB, _RESULT = "_mmrewrite_stub", "return"
_Key = tuple[FunctionType, int]  # a function, and the index of a statement of its body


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


class Stubs:
    """Stubs for the statements at some lines. Run the model under `recording`, then `replaying`.

    A statement is one of its function's own body, with all that is nested in it. One that may
    return stands for the rest of the function.
    """

    def __init__(self, functions: Mapping[Line, FunctionType]):
        self._values: dict[_Key, list[dict[str, object]]] = {}
        self._calls: dict[_Key, int] = {}
        for line, function in functions.items():
            for index, statement in enumerate(function_tree(function).body):
                if statement.lineno <= line.number <= (statement.end_lineno or 0):
                    self._values[function, index] = []

    def __len__(self) -> int:
        return len(self._values)

    def recording(self) -> AbstractContextManager[None]:
        """Return a block in which the statements run, and their results are kept."""
        return self._redirected(is_replay=False)

    def replaying(self) -> AbstractContextManager[None]:
        """Return a block in which the statements give the kept results, in turn."""
        return self._redirected(is_replay=True)

    def rewind(self, *_: object) -> None:
        """Start again at the first results, for a new call of the model."""
        self._calls.clear()

    @contextlib.contextmanager
    def _redirected(self, is_replay: bool) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for origin in dict.fromkeys(function for function, _ in self._values):
                if (site := site_of(origin)).key not in TABLE.get():  # else a rule has it
                    function = self._rewritten(origin, is_replay)
                    redirect(undo, site, lambda _, new=function: new)  # type: ignore[misc]
            yield

    def _rewritten(self, origin: FunctionType, is_replay: bool) -> FunctionType:
        tree = function_tree(origin)
        for index in sorted(
            (i for function, i in self._values if function is origin), reverse=True
        ):
            kept, statement = self._values[origin, index], tree.body[index]
            returns = any(isinstance(node, ast.Return) for node in _own_nodes(statement))
            if not is_replay:
                tree.body[index:] = _recorded(tree.body[index:], index, returns)
            elif kept and returns:
                tree.body[index:] = _at(statement, f"return {_STUB}({index})[{_RESULT!r}]")
            elif kept:
                names = sorted(set.intersection(*map(set, kept)))
                values = f"map({_STUB}({index}).get, {names})"
                tree.body[index : index + 1] = _at(statement, f"[{', '.join(names)}] = {values}")

        def record(
            index: int, scope: Mapping[str, object], stored: str = "", read: str = ""
        ) -> object:
            changed = [n for n in read.split() if type(scope.get(n)) in (list, dict, set)]
            names = [name for name in (*stored.split(), *changed) if name in scope]
            self._values[origin, index].append(_cloned({name: scope[name] for name in names}))
            return scope.get(_RESULT)

        def replay(index: int) -> dict[str, object]:
            kept, done = self._values[origin, index], self._calls.get((origin, index), 0)
            self._calls[origin, index] = done + 1
            return _cloned(kept[min(done, len(kept) - 1)])

        return compile_function(tree, origin, {_STUB: replay if is_replay else record})


def _recorded(rest: list[ast.stmt], index: int, returns: bool) -> list[ast.stmt]:
    """Have the first of the statements pass on its variables, or all of them their result."""
    if not returns:
        names = [node for node in _own_nodes(rest[0]) if isinstance(node, ast.Name)]
        stored = " ".join(name.id for name in names if isinstance(name.ctx, ast.Store))
        read = " ".join(name.id for name in names)
        return [
            rest[0],
            *_at(rest[0], f"{_STUB}({index}, locals(), {stored!r}, {read!r})"),
            *rest[1:],
        ]
    rest = [*rest, *_at(rest[-1], "return")]
    for node in [node for statement in rest for node in _own_nodes(statement)]:
        if isinstance(node, ast.Return):
            result = ast.unparse(node.value) if node.value else "None"
            call = f"{_STUB}({index}, {{{_RESULT!r}: ({result})}}, {_RESULT!r})"
            node.value = ast.parse(call, mode="eval").body
    return rest


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Walk a tree, but not the functions and classes that it defines."""
    yield node
    if not isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.Lambda)):
        for child in ast.iter_child_nodes(node):
            yield from _own_nodes(child)


def _at(statement: ast.stmt, text: str) -> list[ast.stmt]:
    return [ast.copy_location(new, statement) for new in ast.parse(text).body]


def _cloned(values: dict[str, object]) -> dict[str, object]:
    return pytree.tree_map_only(torch.Tensor, torch.clone, values)  # type: ignore[no-any-return]
