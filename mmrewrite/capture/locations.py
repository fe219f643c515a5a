"""Find the line of the user's own code that is behind a node, a guard or an exception."""

from __future__ import annotations

import inspect
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch

from mmrewrite.source import original_location

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_STACK_KEY = "pkg.torch.onnx.stack_trace"
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_GUARD_MACHINERY = (
    _OURS,
    torch.__file__,
    *(os.path.join(_TORCH, "fx", "experimental", name) for name in ("sym", "recording.py")),
)
_HELPERS = 4  # how many frames a node keeps of those that its innermost `forward` called
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_TOOLS = re.compile(r"[/\\](onnxscript|onnx_ir|sympy|numpy|_pytest|pluggy)[/\\]")

# For each text that was decompiled from TorchScript: the file and line that its lines came from.
COMPILED_LINES: dict[str, dict[int, tuple[str, int]]] = {}


@dataclass(frozen=True)
class Line:
    """A line of source, and the path of the submodule that was running it."""

    file: str
    number: int
    module: str = ""

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    @property
    def is_torch(self) -> bool:
        return self.file.startswith(_TORCH)

    def __str__(self) -> str:
        where = f"{self.file}:{self.number}" + (
            f", in submodule {self.module}" if self.module else ""
        )
        return f"{where}: {self.text}" if self.text else where


def at(line: Line | None) -> str:
    """Return an indented line for a message, or nothing."""
    return f"\n  at {line}" if line else ""


def _choose(positions: Iterable[tuple[str, int]]) -> Line | None:
    """Take the innermost of the user's lines, or failing that of a `torch.nn` layer's."""
    layer = None
    for position in positions:
        file, number = original_location(*position)
        file, number = COMPILED_LINES.get(file, {}).get(number, (file, number))
        if file.startswith(os.path.join(_TORCH, "nn", "modules")):
            if layer is None and not file.endswith("module.py"):
                layer = Line(file, number)
        elif not is_library(file):
            return Line(file, number)
    return layer


def is_library(file: str) -> bool:
    is_standard = file.startswith(_STANDARD) and "-packages" not in file
    generated = file.startswith(("<eval_with_key", "<frozen", "<lambda"))
    return is_standard or generated or file.startswith((_TORCH, _OURS)) or bool(_TOOLS.search(file))


def _in_frames(frames: list[tuple[FrameType, int]], model: torch.nn.Module | None) -> Line | None:
    """`frames` run from the innermost out. Those outside the model's call are the caller's."""
    entry = next((i for i, (f, _) in enumerate(frames) if f.f_code.co_name == "call_model"), None)
    frames = frames[:entry]
    line = _choose((frame.f_code.co_filename, number) for frame, number in frames)
    if line is None or model is None:
        return line
    paths = {id(module): path for path, module in model.named_modules()}
    owners = (paths.get(id(frame.f_locals.get("self"))) for frame, _ in frames)
    return replace(line, module=next((path for path in owners if path is not None), ""))


def line_of_error(error: BaseException, model: torch.nn.Module | None = None) -> Line | None:
    for cause in reversed(list(causes(error))):
        stack = getattr(cause, "real_stack", None) or ()  # where Dynamo was, in the traced code
        if line := _choose((frame.filename, frame.lineno) for frame in reversed(stack)):
            return line
        frames = list(traceback.walk_tb(cause.__traceback__))[::-1]
        if line := _in_frames(frames, model):
            return line
    return None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then what caused it, and so on."""
    while error is not None:
        yield error
        error = error.__cause__


def current_line() -> Line | None:
    """The model's line that is running, or that made the node which is being traced again."""
    # Without this frame: a list that held its own frame would keep the tracer's tensors alive.
    frames = list(traceback.walk_stack(inspect.currentframe()))[1:]
    if any(frame.f_code.co_name == "call_model" for frame, _ in frames):
        return _in_frames(frames, None)
    return line_of_meta(torch.fx.traceback.get_current_meta())


def is_asked_by_model() -> bool:
    """Whether the guard being made comes from the model's own code, and not from an operator's."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    asker = next((file for file in files if not file.startswith(_GUARD_MACHINERY)), _TORCH)
    return not asker.startswith(_TORCH)


def keeping_helpers(origin: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the tracer's filter of a node's stack, which keeps only the frames of `forward`."""

    def filter_frames(tracer: object, frames: traceback.StackSummary) -> traceback.StackSummary:
        forwards = [index for index, frame in enumerate(frames) if frame.name == "forward"]
        inner = frames[forwards[-1] + 1 :] if forwards else []
        helpers = [frame for frame in inner if not frame.filename.startswith((_TORCH, _OURS))]
        return traceback.StackSummary.from_list([*origin(tracer, frames), *helpers[-_HELPERS:]])

    return filter_frames


def line_of_meta(meta: Any) -> Line | None:
    """The line behind a node of a captured graph, given its `meta`."""
    found = _FRAME.findall(meta.get("stack_trace") or "")
    line = _choose((file, int(number)) for file, number in reversed(found))
    return line and replace(line, module=module_of_meta(meta))


def line_of_onnx_node(node: Any) -> Line | None:
    traced = node.meta.get("node")
    stack = node.meta.get(_STACK_KEY) or node.metadata_props.get(_STACK_KEY)
    return line_of_meta(traced.meta if traced else {"stack_trace": stack})


def keep_sources_out_of(model: Any) -> None:
    """torch writes the user's paths and source lines into an ONNX model. Keep them in memory."""
    for node in model.graph.all_nodes():
        for key in [key for key in node.metadata_props if key.startswith("pkg.torch.")]:
            node.meta[key] = node.metadata_props.pop(key)


def module_of_meta(meta: Any) -> str:
    paths = [path for path, _ in (meta.get("nn_module_stack") or {}).values()]
    inside = [path.removeprefix("model.") for path in paths if path.startswith("model.")]
    return inside[-1] if inside else ""
