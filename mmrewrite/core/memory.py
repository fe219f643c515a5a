"""Give freed memory back to the system, as the check runs two processes side by side."""

from __future__ import annotations

import contextlib
import ctypes
import os

_LEAN = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=131072"


def release_freed_memory() -> None:
    """glibc keeps freed blocks for later. Other C libraries have no such call."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def with_lean_malloc() -> dict[str, str]:
    """The environment for a process that loads weights. A user's own tunables come last, and win.

    glibc then returns each large block when it is freed, and asks for huge pages, without which
    most of the loading time goes to page faults.
    """
    tunables = filter(None, (_LEAN, os.environ.get("GLIBC_TUNABLES")))
    return {**os.environ, "GLIBC_TUNABLES": ":".join(tunables)}


def has_lean_malloc() -> bool:
    """Whether this process was started so, as the one that runs files for the check is."""
    return os.environ.get("GLIBC_TUNABLES", "").startswith(_LEAN)
