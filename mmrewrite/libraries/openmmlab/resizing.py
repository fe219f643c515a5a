"""mmseg's `resize`, less its advice on sizes."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mmrewrite.plugins import replaces


@replaces("mmseg.models.utils.wrappers.resize", uses="warn interpolate")
def resize_without_warning(
    origin: Any,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    warning: bool = True,
) -> Any:
    """With aligned corners it tests the sizes to print a warning, and each test becomes an `If`."""
    if not (warning and align_corners):
        return NotImplemented
    return origin(input, size, scale_factor, mode, align_corners, False)
