"""Capture a model, and try again where changing its code gets past what stopped the capture."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch.export import ExportedProgram

if TYPE_CHECKING:
    from mmrewrite.capture.captured import Captured


def capture_with_retries(
    captured: Captured, attempt: Callable[[], ExportedProgram]
) -> ExportedProgram:
    """`attempt` captures once, raises torch's own error, and leaves the model as it was.

    After it, `captured.assumptions()` describes that attempt. Return the last attempt's program.
    """
    return attempt()
