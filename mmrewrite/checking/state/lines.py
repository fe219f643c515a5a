"""Find the line of the user's code that changes a piece of state."""

from __future__ import annotations

import dis
import sys
from collections.abc import Collection
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from mmrewrite.capture.locations import Line, is_library
from mmrewrite.capture.state.places import Memory, Place, leaves_of
from mmrewrite.checking.reference import Reference
from mmrewrite.checking.state.streams import Calls, Stream
from mmrewrite.torch_compat.tracing import version_of


class _Found(BaseException):
    pass


def line_of_change(reference: Reference, calls: Calls, places: Collection[Place]) -> Line | None:
    """Step through the calls until one of `places` changes.

    If none does, return a line that assigns to such a name, in a function that ran.
    """
    running: list[Line | None] = [None]  # the line that each of the user's open frames is at
    codes: dict[CodeType, None] = {}

    def start(model: nn.Module, done: int) -> None:
        if done:
            return
        memory, paths = Memory(model), {id(each): path for path, each in model.named_modules()}
        before = leaves_of(memory.read(places))
        marks = _marks(before)

        def trace(frame: FrameType, event: str, _: object) -> Any:
            # The methods that `dataclass` writes for our classes have no file.
            is_ours = frame.f_globals.get("__name__", "").startswith("mmrewrite.")
            if event == "call" and (is_ours or is_library(frame.f_code.co_filename)):
                return None
            if running[-1] and _marks(leaves_of(memory.read(places))) != marks:
                raise _Found(running[-1])
            codes[frame.f_code] = None
            if event == "call":
                running.append(None)
            elif event == "return":
                running.pop()
            elif event == "line":
                module = paths.get(id(frame.f_locals.get("self")), "")
                running[-1] = Line(frame.f_code.co_filename, frame.f_lineno, module)
            return trace

        sys.settrace(trace)

    previous = sys.gettrace()
    try:
        Stream(reference, calls, start)
    except _Found as found:
        return found.args[0]  # type: ignore[no-any-return]
    finally:
        sys.settrace(previous)
    return _mention(codes, {place.name.rpartition(".")[2] for place in places})


def _marks(leaves: dict[str, Any]) -> dict[str, object]:
    return {
        path: (leaf.data_ptr(), id(leaf), version_of(leaf)) if torch.is_tensor(leaf) else repr(leaf)
        for path, leaf in leaves.items()
    }


def _mention(codes: Collection[CodeType], names: Collection[str]) -> Line | None:
    found = [
        (not step.opname.startswith("STORE"), Line(code.co_filename, step.positions.lineno))
        for code in codes
        for step in dis.get_instructions(code)
        if isinstance(step.argval, str) and step.argval in names
        if step.positions and step.positions.lineno
    ]
    return min(found, key=lambda pair: pair[0])[1] if found else None
