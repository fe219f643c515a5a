"""Rewrite exception handlers as branches, where data can make the guarded code fail."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from types import FunctionType

from mmrewrite.capture.control_flow.runtime.catching import Catcher
from mmrewrite.capture.control_flow.syntax.catching import CATCHER, TryAsIf
from mmrewrite.capture.locations import Line
from mmrewrite.core.sections import Section, add_section
from mmrewrite.source import SourceError, compile_function, function_tree, source_diff

_WHEN = "These run in the file where an index is out of range or `torch.linalg` would raise."


class HandlersAsBranches:
    """`guarding` has the lines of each function's handlers. `functions` are their replacements."""

    def __init__(self, guarding: Mapping[FunctionType, set[int]]):
        self.functions: dict[FunctionType, FunctionType] = {}
        self._branched: dict[str, set[int]] = {}  # by file; filled in as the replacements run
        for origin, lines in guarding.items():
            with contextlib.suppress(SourceError):
                tree = TryAsIf(lines).visit(function_tree(origin))
                if source_diff(origin, tree):
                    found = self._branched.setdefault(origin.__code__.co_filename, set())
                    names = {CATCHER: functools.partial(Catcher, found)}
                    self.functions[origin] = compile_function(tree, origin, names)

    def report(self) -> list[Line]:
        """Add a section on the handlers that became branches, and return their lines."""
        done = [Line(file, n) for file, numbers in self._branched.items() for n in sorted(numbers)]
        if done:
            add_section(Section("Exception handlers as branches", [_WHEN, *map(str, done)]))
        return done
