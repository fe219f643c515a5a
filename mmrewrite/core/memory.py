"""Give freed memory back to the system, as the check runs two processes side by side."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator

_LEAN = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=131072"
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h


def release_freed_memory() -> None:
    """glibc keeps freed blocks for later. Other C libraries have no such call."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Have glibc keep freed blocks, so that each call of a model doesn't fault its pages in anew.

    Its settings can't be read. Afterwards they are those that it tunes itself to for large blocks.
    """
    _tune({_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**30})
    try:
        yield
    finally:
        _tune({_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26})
        release_freed_memory()


def _tune(settings: dict[int, int]) -> None:
    with contextlib.suppress(OSError, AttributeError, TypeError):
        for key, value in settings.items():
            ctypes.CDLL(None).mallopt(key, value)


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
