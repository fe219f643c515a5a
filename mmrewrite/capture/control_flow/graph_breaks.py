"""Find the model's function and line at a graph break, or at a guard on a size."""

from __future__ import annotations

import ast
import gc
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any

from mmrewrite.capture.control_flow.syntax.expressions import (
    TENSOR_TYPES,
    name_of,
    repeats_one_item,
)
from mmrewrite.capture.control_flow.syntax.nodes import COMPREHENSIONS, only_raises
from mmrewrite.source import original_location

_MACHINERY = ("torch", "mmrewrite", "sympy", *sys.stdlib_module_names)
_CONVERTIBLE = (
    "mmrewrite.rules.",
    "mmrewrite.backends.",
    "mmrewrite.libraries.",
    "torch.nn.modules.transformer",
)
_INTERCEPTION = "mmrewrite.rewriters."
_SEQUENCE_MAKERS = {"range", "list", "tuple", "tolist", "unbind", "split", "chunk", *TENSOR_TYPES}


@dataclass(frozen=True)
class GraphBreak:
    """Where the capture needed a value: a line, in the frame of a `def` or a converted block."""

    frame: FrameType
    number: int

    @property
    def code(self) -> CodeType:
        return self.frame.f_code

    @property
    def location(self) -> tuple[str, int]:
        """The file and line in the original source."""
        return original_location(self.code.co_filename, self.number)

    @property
    def is_in_library(self) -> bool:
        return f"-packages{os.sep}" in self.location[0]

    def function(self) -> FunctionType | None:
        """Return the function, which the garbage collector shows once the frame has returned."""
        held = gc.get_referents(self.frame)
        return next((f for f in held if isinstance(f, FunctionType) and _ran(f, self.code)), None)


def _ran(function: FunctionType, code: CodeType) -> bool:
    return function.__code__ is code


def is_models(frame: FrameType) -> bool:
    """Whether a frame runs code that may be converted: the model's, or a rule's."""
    module = frame.f_globals.get("__name__", "")
    if module.startswith(_CONVERTIBLE):
        return not module.startswith(("mmrewrite.rules.operators", "mmrewrite.rules.quantization"))
    return module.partition(".")[0] not in _MACHINERY and not frame.f_code.co_filename.startswith(
        "<eval"
    )


def _breaks(frames: Iterable[tuple[FrameType, int]]) -> Iterator[GraphBreak]:
    """From the innermost out. A lambda or comprehension counts as the function that holds it."""
    inner = None
    for frame, number in frames:
        code = frame.f_code
        if code.co_name == "call_model" or code.co_qualname == "FlatModel.forward":
            return
        if not is_models(frame):
            continue
        if code.co_name.startswith("<") and not code.co_filename.startswith("<rewritten"):
            inner = inner or (code.co_filename, number)
            continue
        yield GraphBreak(frame, inner[1] if inner and inner[0] == code.co_filename else number)
        inner = None


def breaks_of_error(error: BaseException) -> list[GraphBreak]:
    """Return the model's places in an error's traceback, the innermost first."""
    return list(_breaks(reversed(list(traceback.walk_tb(error.__traceback__)))))


def current_breaks() -> list[GraphBreak]:
    """Return the places in the model that are running now, the innermost first."""
    return list(_breaks(traceback.walk_stack(sys._getframe())))


def current_break() -> GraphBreak | None:
    """Return the innermost place in the model that is running now."""
    return next(_breaks(traceback.walk_stack(sys._getframe())), None)


def is_truth_test() -> bool:
    """Whether what is running answers `bool(...)` in the model, and not in an operator."""
    is_asked = False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name, module = frame.f_code.co_name, frame.f_globals.get("__name__", "")
        if name == "__bool__":
            is_asked = True
        elif is_models(frame):
            return is_asked
        elif is_asked and name != "__torch_function__" and not module.startswith(_INTERCEPTION):
            return False
    return False


def has_other_course(tree: Any, line: int, is_test: bool) -> bool:
    """Whether converting `line` would capture more than an exception.

    The line has tested a size if `is_test`, and otherwise has taken one as a plain number.
    """
    here = [n for n in ast.walk(tree) if _span(n)[0] <= line <= _span(n)[1]]
    if not is_test:
        calls = (n.func for n in here if isinstance(n, ast.Call))
        names = set(map(name_of, calls))
        loops = (ast.For, *COMPREHENSIONS)
        is_long = any(isinstance(n, loops) or repeats_one_item(n) for n in here)
        return is_long or bool(names & _SEQUENCE_MAKERS)
    for node in here:
        if isinstance(node, ast.Assert):
            return False
        if isinstance(node, ast.If) and (only_raises(node.body) or only_raises(node.orelse)):
            return False
    return True


def _span(node: ast.AST) -> tuple[int, int]:
    """The lines of an expression, or of a statement's head."""
    head = getattr(node, "test", None) or getattr(node, "iter", None)
    last = head if isinstance(node, ast.stmt) and head else node
    return getattr(node, "lineno", 0), getattr(last, "end_lineno", None) or 0
