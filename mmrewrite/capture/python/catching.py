"""Capture again with exception handlers as branches, where data can make the guarded code fail."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from types import FunctionType

from torch.export import ExportedProgram

from mmrewrite.capture.control_flow.runtime.catching import Catcher
from mmrewrite.capture.control_flow.syntax.catching import CATCHER, TryAsIf
from mmrewrite.capture.locations import Line
from mmrewrite.capture.python.handlers import Handlers, report_left_out
from mmrewrite.core.sections import Section, add_section, collecting_sections
from mmrewrite.rewriters.interception import redirect
from mmrewrite.rewriters.sites import site_of
from mmrewrite.source import SourceError, compile_function, function_tree, source_diff

Capture = Callable[[], ExportedProgram]


def capture_with_handlers(capture: Capture, handlers: Handlers, converts: bool) -> ExportedProgram:
    """`handlers` follows each `capture()`. With `converts`, an `if` on data can be captured.

    Reports the handlers that the program lacks.
    """
    with collecting_sections() as sections:
        program = capture()
    left_out = handlers.left_out()
    converted: dict[str, set[int]] = {}
    if converts and (functions := _rewritten(handlers.guarding, converted)):
        try:
            with contextlib.ExitStack() as undo, collecting_sections() as sections:
                for origin, function in functions.items():
                    redirect(undo, site_of(origin), lambda _, f=function: f)  # type: ignore[misc]
                program = capture()
        except Exception:
            converted.clear()
            with collecting_sections() as sections:
                program = capture()
    done = [Line(file, number) for file, numbers in converted.items() for number in sorted(numbers)]
    if done:
        text = "These run in the file where an index is out of range or `torch.linalg` would raise."
        sections.append(Section("Exception handlers as branches", [text, *map(str, done)]))
    for section in sections:
        add_section(section)
    report_left_out({line: cause for line, cause in left_out.items() if line not in done})
    return program


def _rewritten(
    guarding: Mapping[FunctionType, set[int]], converted: dict[str, set[int]]
) -> dict[FunctionType, FunctionType]:
    """Rewrite each function's handlers. As they run, `converted` gains their lines, by file."""
    functions = {}
    for origin, lines in guarding.items():
        with contextlib.suppress(SourceError):
            tree = TryAsIf(lines).visit(function_tree(origin))
            if source_diff(origin, tree):
                found = converted.setdefault(origin.__code__.co_filename, set())
                names = {CATCHER: functools.partial(Catcher, found)}
                functions[origin] = compile_function(tree, origin, names)
    return functions
