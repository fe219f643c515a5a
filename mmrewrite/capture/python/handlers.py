"""The model's `except` and `suppress`: errors that they swallow, and handlers that a file lacks."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import linecache
import re
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any

import torch

from mmrewrite.capture.control_flow.graph_breaks import GraphBreak
from mmrewrite.capture.locations import Line, at, current_line
from mmrewrite.capture.python.model_code import last_name, parsed, source_of
from mmrewrite.capture.python.shadowing import NeedsShadow
from mmrewrite.capture.python.uses import are_messages
from mmrewrite.core.sections import Section, add_section
from mmrewrite.source import original_location

_NORMAL_EXITS = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")
_CAPTURE_MODULES = ("torch._subclasses", "torch.fx", "torch._dynamo", "torch._export", "mmrewrite.")
_SYMBOLIC_CODE = (
    "sympy", "torch.fx.experimental.sym", "torch.utils._sympy", "torch._numpy",
    "mmrewrite.capture.sizes.traced_arrays", "mmrewrite.capture.sizes.symbolic_math",
)  # fmt: skip
_ABOUT_CAPTURE = re.compile(
    r"Sym(Int|Float|Bool)|Fake ?Tensor|fake (impl|tensor)|TracedArray|symbolic sizes|data pointer"
    r"|tensor subclass|meta tensor|Rational instance",
    re.IGNORECASE,
)
# Asking a number for its length, for one, fails in eager PyTorch just the same.
_DUCK_TYPING = re.compile(r"has no (len|attribute)|not (iterable|subscriptable|callable)|non-iter")
_HANDLER = re.compile(r"^\s*except\b|suppress\(", re.MULTILINE)
_QUERIES = {"__get__", "__len__", "size", "dim", "numel", "stride", "is_contiguous"}
# Operators that raise on some values of the right shape, or hand a value to Python that may.
_FALLIBLE = re.compile(
    r"(linalg_)?(cholesky|inv|inverse|solve|tensorinv|tensorsolve|lu_factor|ldl_factor|eigh?|svd)"
    r"|embedding(_bag)?|index_(select|add|put|copy|fill)_?|gather|take|scatter(_add|_reduce)?_?"
    r"|one_hot|multinomial|bincount|repeat_interleave|nonzero|masked_select|unique"
    r"|item|tolist|numpy|__(bool|int|index|float)__"
)
# What no value in a tensor brings about.
_NOT_FROM_DATA = {
    "AttributeError", "ImportError", "MemoryError", "ModuleNotFoundError", "NameError",
    "NotImplementedError", "OSError", "OutOfMemoryError", "StopIteration", "TypeError",
    "KeyboardInterrupt",
}  # fmt: skip


@dataclass(frozen=True)
class _Handler:
    """An `except` clause or a `suppress` that goes on after an error."""

    first_statement: int  # the line of the clause's first statement, or of the `suppress`
    catches_data: bool  # it catches what bad values raise
    guards_a_test: bool  # the guarded lines have a `raise` or `assert` of their own
    only_reports: bool  # nothing in the whole statement bears on the model's results


class Handlers:
    """Follows the model's exception handlers. `guarding` has those that data can reach."""

    def __init__(self) -> None:
        self.guarding: dict[FunctionType, set[int]] = {}
        self._open: dict[Line, Line | None] = {}
        self._reached: list[GraphBreak] = []
        self._running: dict[FrameType, str] = {}  # those with handlers, and their files' text
        self._passing: dict[FrameType, list[BaseException]] = {}
        self._swallowed: list[BaseException] = []
        self._taken: set[Line] = set()

    @contextlib.contextmanager
    def one_call(self) -> Iterator[None]:
        """Raise the first of the capture's own errors that the model caught, whatever followed."""
        self._open, self._taken, self._swallowed = {}, set(), []
        try:
            yield
        except Exception:
            if not self._swallowed:
                raise
        finally:
            for stop in self._reached:
                is_original = stop.location[0] == stop.code.co_filename
                if is_original and (function := stop.function()):
                    self.guarding.setdefault(function, set()).add(stop.number)
            self._reached = []
        if self._swallowed:
            raise self._swallowed[0]

    def trace(self, frame: FrameType, event: str, argument: Any) -> None:
        """The trace function for a frame that can catch an error."""
        if event == "call" and _may_have_handler(frame):
            self._running[frame] = source_of(frame)
        elif event == "exception":
            around = self._around(frame)
            self._taken.update(_line(frame, handler) for handler in around)
            is_harmless = bool(around) and around[-1].only_reports
            if not is_harmless and (error := _capture_error(argument[1])):
                self._passing.setdefault(frame, []).append(error)
        elif event == "return":
            self._running.pop(frame, None)
            errors = self._passing.pop(frame, ())
            if errors and dis.opname[frame.f_code.co_code[frame.f_lasti]] in _NORMAL_EXITS:
                self._swallowed += errors

    def note_operator(self, name: str, args: Sequence[Any]) -> None:
        """Record that the model calls a torch function, inside whichever `try` blocks are open."""
        for frame in () if name in _QUERIES else self._running:
            for handler in (each for each in self._around(frame) if not each.only_reports):
                line = _line(frame, handler)
                may_fail = handler.catches_data and (handler.guards_a_test or _may_fail(name, args))
                if not self._open.setdefault(line, None) and may_fail:
                    self._open[line] = current_line()
                    self._reached.append(GraphBreak(frame, line.number))

    def _around(self, frame: FrameType) -> list[_Handler]:
        source = self._running.get(frame, "")
        return _handlers_around(source, frame.f_code.co_firstlineno, frame.f_lineno)

    def left_out(self) -> dict[Line, Line | None]:
        """Map each handler that the last call left out to what may fail on data there, if any."""
        return {h: cause for h, cause in self._open.items() if cause or h not in self._taken}


def report_left_out(found: Mapping[Line, Line | None]) -> None:
    """List handlers that the file leaves out, and warn of those that data can reach."""
    rows = [
        {"line": f"{h.file}:{h.number}", "code": h.text, "may fail on data": str(cause or "")}
        for h, cause in found.items()
    ]
    text = "A file can't catch an error. Where the model would run one of these, it does not."
    if rows and add_section(Section("Exception handlers left out", [text], rows)):
        for handler, cause in ((h, cause) for h, cause in found.items() if cause):
            warnings.warn(
                f"The file leaves out an exception handler{at(handler)}\nand what that guards "
                f"can fail on some inputs{at(cause)}\nOn those the file is wrong. Test for "
                "the case with `if`, which is exported, in the model or in a function rule.",
                stacklevel=1,
            )


def _line(frame: FrameType, handler: _Handler) -> Line:
    """Rewritten text maps back statement by statement, and an `except` clause is none."""
    file, number = original_location(frame.f_code.co_filename, handler.first_statement)
    above = (Line(file, each) for each in range(number, 0, -1))
    return next((n for n in above if _HANDLER.search(n.text)), Line(file, number))


def _capture_error(error: BaseException | None) -> BaseException | None:
    """Return `error`, or one that led to it, if real tensors would not have raised it."""
    while error is not None and not _comes_from_capture(error):
        error = error.__context__
    return error


def _comes_from_capture(error: BaseException) -> bool:
    module = type(error).__module__
    if module.startswith(_CAPTURE_MODULES):
        return isinstance(error, (Exception, NeedsShadow))
    modules = (str(f.f_globals.get("__name__")) for f, _ in traceback.walk_tb(error.__traceback__))
    is_symbolic = any(name.startswith(_SYMBOLIC_CODE) for name in modules)
    text = " ".join(each for each in error.args if isinstance(each, str))
    return bool(is_symbolic or _ABOUT_CAPTURE.search(text)) and not _DUCK_TYPING.search(text)


def _may_fail(name: str, args: Sequence[Any]) -> bool:
    if name in ("__getitem__", "__setitem__"):
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        return any(isinstance(part, torch.Tensor) for part in index)
    return bool(_FALLIBLE.fullmatch(name))


def _may_have_handler(frame: FrameType) -> bool:
    """Judged by the function's text, as parsing each of a library's files would take seconds."""
    code = frame.f_code
    last = max(number or 0 for *_, number in code.co_lines())
    text = "".join(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last])
    return bool(_HANDLER.search(text))


@functools.lru_cache(maxsize=1024)
def _handlers_around(source: str, first: int, line: int) -> list[_Handler]:
    """Those in force at `line` of the function that starts at `first`, the innermost last."""
    parents = parsed(source)
    blocks = (node for node in parents if isinstance(node, (ast.Try, ast.With)))
    around = (n for n in blocks if first <= n.lineno <= line <= (n.body[-1].end_lineno or 0))
    return [handler for node in around for handler in _handlers_at(node, parents)]


def _handlers_at(node: ast.Try | ast.With, parents: dict[ast.AST, Any]) -> Iterator[_Handler]:
    clauses: list[tuple[int, list[Any], list[ast.stmt]]] = []  # line, kinds of error, statements
    if isinstance(node, ast.Try):
        for clause in (each for each in node.handlers if not _always_raises(each.body)):
            kinds = getattr(clause.type, "elts", [clause.type])
            clauses.append((clause.body[0].lineno, kinds, clause.body + node.orelse))
    else:
        calls = (i.context_expr for i in node.items if isinstance(i.context_expr, ast.Call))
        clauses += [(c.lineno, c.args, []) for c in calls if last_name(c.func) == "suppress"]
    for number, kinds, statements in clauses:
        inside = (part for statement in node.body for part in ast.walk(statement))
        yield _Handler(
            number,
            catches_data=not set(map(last_name, kinds)) <= _NOT_FROM_DATA,
            guards_a_test=any(isinstance(part, (ast.Raise, ast.Assert)) for part in inside),
            only_reports=are_messages(node.body + statements, parents),
        )


def _always_raises(block: Sequence[ast.stmt]) -> bool:
    leaves = (ast.Return, ast.Break, ast.Continue)
    escapes = any(isinstance(part, leaves) for statement in block for part in ast.walk(statement))
    return isinstance(block[-1], ast.Raise) and not escapes
