"""Find the model's own code on the call stack."""

from __future__ import annotations

import dis
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from mmrewrite.source import original_location

_NOT_THE_MODEL = (
    "torch.", "contextlib.", "mmrewrite.graph.", "mmrewrite.rewriters.", "mmrewrite.torch_compat.",
    "mmrewrite.deploy.",
)  # fmt: skip
_PASSES_ON = ("LOAD_", "CACHE", "KW_NAMES", "PRECALL", "PUSH_NULL", "EXTENDED_ARG")


def model_frames() -> Iterator[FrameType]:
    """Yield the running frames that aren't torch's or mmrewrite's, from the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _is_the_model(frame):
            yield frame
        frame = frame.f_back


def current_location() -> str:
    """Return `file:line` of the model's code that is running, seeing through generated code."""
    frame = next(model_frames(), None)
    return _location(frame, frame.f_lineno) if frame else "an unknown line"


def location_of(error: BaseException) -> str:
    """Return `file:line` of the model's code that an exception came through last."""
    steps = [step for step in traceback.walk_tb(error.__traceback__) if _is_the_model(step[0])]
    return _location(*steps[-1]) if steps else "its call"


def _is_the_model(frame: FrameType) -> bool:
    return not f"{frame.f_globals.get('__name__')}.".startswith(_NOT_THE_MODEL)


def _location(frame: FrameType, line: int) -> str:
    if origin := frame.f_globals.get("__origins__", {}).get(line):
        return str(origin)
    return "{}:{}".format(*original_location(frame.f_code.co_filename, line))


def is_passed_straight_on(frame: FrameType, read_at: int) -> bool:
    """Say whether what `frame` read at that instruction is a bare argument of its current call."""
    between = [dis.opname[code] for code in frame.f_code.co_code[read_at : frame.f_lasti + 2 : 2]]
    return [name for name in between if not name.startswith(_PASSES_ON)] in (["CALL"], ["CALL_KW"])
