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
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch

from mmrewrite.core.time_limits import check_deadline
from mmrewrite.source import original_location

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_PLACE = re.compile(r"^ +at (.+?):(\d+)(?:$|: |, in submodule )", re.MULTILINE)
_STACK_KEY = "pkg.torch.onnx.stack_trace"
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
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
    """A line of source, and the path of the submodule that was running it.

    For a line of an installed library, `caller` is the user's line that led into it.
    """

    file: str
    number: int
    module: str = field(default="", compare=False)
    caller: Line | None = field(default=None, compare=False)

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


def at(line: Line | None, indent: str = "  ") -> str:
    """Return an indented line for a message, with its caller's below it, or nothing."""
    if line is None:
        return ""
    return f"\n{indent}at {line}" + (f"\n{indent}called from {line.caller}" if line.caller else "")


def with_lines(found: Iterable[tuple[str, Line | None]]) -> str:
    """List things for a message, each once, with the first few of its lines below it."""
    places: dict[str, dict[Line | None, None]] = {}
    for what, line in found:
        places.setdefault(what, {}).update({line: None} if line else {})
    return "".join(
        f"\n  {what}" + "".join(at(line, "    ") for line in list(lines)[:3])
        for what, lines in places.items()
    )


def lines_in(message: str) -> list[Line]:
    """Return the lines that `at` put into a message."""
    return [Line(file, int(number)) for file, number in _PLACE.findall(message)]


def _choose(positions: Iterable[tuple[str, int]]) -> Line | None:
    """Take the innermost of the model's lines, or failing that of a `torch.nn` layer's."""
    layer = installed = None
    for position in positions:
        file, number = original_location(*position)
        file, number = COMPILED_LINES.get(file, {}).get(number, (file, number))
        if file.startswith(os.path.join(_TORCH, "nn", "modules")):
            if layer is None and not file.endswith("module.py"):
                layer = Line(file, number)
        elif _is_users(file):
            line = Line(file, number)
            return replace(installed, caller=line) if installed else line
        elif installed is None and not is_library(file):
            installed = Line(file, number)
    return installed or layer


def _is_users(file: str) -> bool:
    return f"-packages{os.sep}" not in file and not is_library(file)


def is_library(file: str) -> bool:
    is_standard = file.startswith(_STANDARD) and "-packages" not in file
    generated = file.startswith(("<eval_with_key", "<frozen", "<lambda"))
    return is_standard or generated or file.startswith((_TORCH, _OURS)) or bool(_TOOLS.search(file))


def _in_frames(frames: list[tuple[FrameType, int]]) -> Line | None:
    """`frames` run from the innermost out. Those outside the model's call are the caller's."""
    entry = _entry_among(frames)
    if entry is None:  # an installed package is a converter here, and the user's code is a rule
        frames = [pair for pair in frames if _is_users(pair[0].f_code.co_filename)]
    line = _choose((frame.f_code.co_filename, number) for frame, number in frames[:entry])
    if line is None or entry is None:
        return line
    model = frames[entry][0].f_locals.get("model")
    if not isinstance(model, torch.nn.Module):
        return line
    paths = {id(module): path for path, module in model.named_modules()}
    methods = (frame for frame, _ in frames[:entry] if frame.f_code.co_varnames[:1] == ("self",))
    owners = (paths.get(id(frame.f_locals.get("self"))) for frame in methods)
    return replace(line, module=next((path for path in owners if path is not None), ""))


def _entry_among(frames: list[tuple[FrameType, int]]) -> int | None:
    return next((i for i, (f, _) in enumerate(frames) if f.f_code.co_name == "call_model"), None)


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """Return the frames and line numbers of an error and its causes, from the innermost out."""
    return [pair for cause in causes(error) for pair in traceback.walk_tb(cause.__traceback__)][
        ::-1
    ]


def is_raised_by_model(error: BaseException) -> bool:
    """Whether the error came up while the model was being called."""
    return _entry_among(frames_of(error)) is not None


def line_of_error(error: BaseException) -> Line | None:
    """The model's line, or a rule's, that was running when the error was raised."""
    for cause in reversed(list(causes(error))):
        stack = getattr(cause, "real_stack", None) or ()  # where Dynamo was, in the traced code
        if line := _choose((frame.filename, frame.lineno) for frame in reversed(stack)):
            return line
    return _in_frames(frames_of(error))


def line_of_function(function: Any) -> Line | None:
    """The line at which a function or a method is defined, if it is written in Python."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and Line(*original_location(code.co_filename, code.co_firstlineno))


def line_of_model(model: object) -> Line | None:
    """For a fault of no one line: where `forward` is defined, or else the user's call of us."""
    defined = None
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        defined = line_of_function(getattr(module, "forward", None))
        if defined and not is_library(defined.file):
            return defined
        if not type(module).__module__.startswith("mmrewrite."):  # else it wraps the user's
            break
    callers = ((frame.f_code.co_filename, n) for frame, n in traceback.walk_stack(None))
    return _choose(each for each in callers if _is_users(each[0]) and each[0][0] != "<") or defined


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then what caused it, and so on."""
    while error is not None:
        yield error
        error = error.__cause__


def current_line() -> Line | None:
    """The model's line that is running, or that made the node which is being traced again."""
    # Without this frame: a list that held its own frame would keep the tracer's tensors alive.
    frames = list(traceback.walk_stack(inspect.currentframe()))[1:]
    if _entry_among(frames) is not None:
        return _in_frames(frames)
    return line_of_meta(torch.fx.traceback.get_current_meta())


def is_asked_by_model() -> bool:
    """Whether the guard being made comes from the model's own code, and not from an operator's."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    asker = next((file for file in files if not file.startswith(_GUARD_MACHINERY)), _TORCH)
    return not asker.startswith(_TORCH)


def keeping_helpers(origin: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the tracer's filter of a node's stack, which keeps only the frames of `forward`."""

    def filter_frames(tracer: object, frames: traceback.StackSummary) -> traceback.StackSummary:
        check_deadline()
        forwards = [index for index, frame in enumerate(frames) if frame.name == "forward"]
        if not forwards:
            return origin(tracer, frames)  # type: ignore[no-any-return]
        inner = frames[forwards[-1] + 1 :]
        helpers = [frame for frame in inner if not frame.filename.startswith((_TORCH, _OURS))]
        users = [frame for frame in frames[forwards[0] :] if _is_users(frame.filename)]
        kept = [*origin(tracer, frames), *helpers[-_HELPERS:]]
        if users and users[-1] not in kept:  # the line that called into a library
            outer = frames[: frames.index(users[-1])]
            kept.insert(sum(frame in outer for frame in kept), users[-1])
        return traceback.StackSummary.from_list(kept)

    return filter_frames


def line_of_meta(meta: Any) -> Line | None:
    """The line behind a node of a captured graph, given its `meta`."""
    found = _FRAME.findall(meta.get("stack_trace") or "")
    line = _choose((file, int(number)) for file, number in reversed(found))
    return line and replace(line, module=module_of_meta(meta))


def line_of_onnx_node(node: Any) -> Line | None:
    if traced := node.meta.get("node"):
        return line_of_meta(traced.meta)
    kept = {**node.metadata_props, **node.meta}
    scopes = re.findall(r"'([^']*)'", kept.get(_SCOPES_KEY, ""))  # the last is the node's name
    modules = {path: (path, None) for path in scopes[:-1]}
    return line_of_meta({"stack_trace": kept.get(_STACK_KEY), "nn_module_stack": modules})


def keep_sources_out_of(model: Any) -> None:
    """torch writes the user's paths and source lines into an ONNX model. Keep them in memory."""
    for node in model.graph.all_nodes():
        for key in [key for key in node.metadata_props if key.startswith("pkg.torch.")]:
            node.meta[key] = node.metadata_props.pop(key)


def module_of_meta(meta: Any) -> str:
    paths = [path for path, _ in (meta.get("nn_module_stack") or {}).values()]
    inside = [path.removeprefix("model.") for path in paths if path.startswith("model.")]
    return inside[-1] if inside else ""
