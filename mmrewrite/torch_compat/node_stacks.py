"""Have each captured node remember the line that made it. torch keeps only frames of `forward`."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]

_KEPT = 4
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


def keeping_helpers(origin: Function) -> Function:
    """Wrap the tracer's filter of frames, to keep those that the innermost `forward` called."""

    def filter_frames(tracer: Any, frames: traceback.StackSummary) -> traceback.StackSummary:
        kept = origin(tracer, frames)
        last = max((i for i, frame in enumerate(frames) if frame.name == "forward"), default=None)
        if last is None:
            return kept  # type: ignore[no-any-return]
        helpers = [f for f in frames[last + 1 :] if not f.filename.startswith((_TORCH, _OURS))]
        return traceback.StackSummary.from_list([*kept, *helpers[-_KEPT:]])

    return filter_frames
