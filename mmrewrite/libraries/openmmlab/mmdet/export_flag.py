"""Keep mmdet out of the branches that it has for ONNX."""

from __future__ import annotations

import inspect
from typing import Any

from mmrewrite.plugins import replaces

_CODEBASES = ("mmdet", "mmyolo", "mmrotate", "mmdet3d")


@replaces("torch.onnx.is_in_onnx_export", uses="")
def not_exporting_for_mmdet(origin: Any) -> Any:
    """Those branches skip the score threshold, and import a module that mmdet 3 has dropped."""
    frame = inspect.currentframe()
    while frame and _module(frame).startswith((__name__, "mmrewrite.rewriters.", "torch.")):
        frame = frame.f_back
    return False if frame and _module(frame).partition(".")[0] in _CODEBASES else NotImplemented


def _module(frame: Any) -> str:
    return str(frame.f_globals.get("__name__"))
