"""Tell the model's own Python from torch's, and follow its frames while it is captured."""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import itertools
import linecache
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from mmrewrite.capture.locations import is_library
from mmrewrite.rewriters import gates
from mmrewrite.torch_compat.dynamo import never_compile

# Besides Python's own library, these hand a value on for whoever called them.
_RELAYS = (
    "torch.overrides", "torch._tensor", "numpy", "mmrewrite.rewriters.interception",
    "mmrewrite.capture.sizes.symbolic_builtins",
)  # fmt: skip


@functools.lru_cache(maxsize=4096)
def is_model_file(file: str) -> bool:
    """Whether a file is the model's: not torch's, Python's, an exporter's or ours."""
    return not is_library(file)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame` and its callers, as far out as the call of the model."""
    while frame and frame.f_code.co_name != "call_model":
        yield frame
        frame = frame.f_back


def model_caller() -> FrameType | None:
    """Return the frame on whose behalf this package's code is running, if that is the model's."""
    for frame in itertools.dropwhile(_is_watching, frames_from(sys._getframe())):
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if is_model_file(code.co_filename):
            return frame
        is_gate = code.co_filename == gates.__file__ or code.co_name == "__torch_function__"
        is_relay = is_gate or module.startswith(_RELAYS)
        if not is_relay and module.partition(".")[0] not in sys.stdlib_module_names:
            break
    return None


def _is_watching(frame: FrameType) -> bool:
    return frame.f_globals.get("__package__") in (__package__, "mmrewrite.capture.torchscript")


def source_of(frame: FrameType) -> str:
    """Return the text of a frame's file, or nothing."""
    return "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Keep the finalizers of unrelated objects from running in the middle of a block."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@functools.lru_cache(maxsize=16)
def parsed(source: str) -> dict[ast.AST, Any]:
    """Map each node of a file's syntax tree to its parent. It is empty without valid source."""
    # A collection runs finalizers, and a parse in one of those corrupts this one (CPython 3.11).
    try:
        with without_garbage_collection():
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def last_name(node: ast.AST) -> str:
    """The last part of a dotted name, or nothing for any other expression."""
    return getattr(node, "id", None) or getattr(node, "attr", "")


@contextlib.contextmanager
def following(
    first_call: Callable[[FrameType], bool], trace: Callable[[FrameType, str, Any], None]
) -> Iterator[None]:
    """Call `first_call(frame)` as each function first starts in this thread.

    If it returns True, `trace` gets the "call", "exception" and "return" events of that function.
    """
    followed: dict[int, tuple[CodeType, bool]] = {}

    def on_event(frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if id(code) not in followed:
            followed[id(code)] = code, first_call(frame)
        if not followed[id(code)][1]:
            return None
        frame.f_trace_lines = False
        trace(frame, event, argument)
        return on_event

    before = sys.gettrace()
    sys.settrace(never_compile(on_event))
    try:
        yield
    finally:
        sys.settrace(before)
