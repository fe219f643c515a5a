"""Give freed memory back to the system, as the check runs two processes side by side."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Mapping


def release_freed_memory() -> None:
    """glibc keeps freed blocks for later. Other C libraries have no such call."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def with_lean_malloc(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for a process that loads weights. A user's own tunables come last, and win.

    glibc then returns each large block when it is freed, and asks for huge pages, without which
    most of the loading time goes to page faults.
    """
    ours = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=131072"
    tunables = filter(None, (ours, environment.get("GLIBC_TUNABLES")))
    return {**environment, "GLIBC_TUNABLES": ":".join(tunables)}
