"""Give freed memory back to the system, as the check runs two processes side by side."""

from __future__ import annotations

import contextlib
import ctypes


def release_freed_memory() -> None:
    """glibc keeps freed blocks for later. Other C libraries have no such call."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
