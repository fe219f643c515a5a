"""Tune glibc's allocator for the check, which calls a model many times."""

from __future__ import annotations

import contextlib
import ctypes
import platform
from collections.abc import Iterator

from mmrewrite.capture.speedups.switch import enabled_speedups

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h


@contextlib.contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Have glibc keep freed blocks, so that each call of a model doesn't fault its pages in anew.

    Its settings can't be read. Afterwards they are those that it tunes itself to for large blocks.
    """
    if platform.libc_ver()[0] != "glibc" or not enabled_speedups():
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, 2**30)
    try:
        yield
    finally:
        libc.mallopt(_MMAP_MAX, 2**16)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)
