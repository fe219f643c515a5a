"""Keep threads from undoing each other's changes to what belongs to the whole process."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

_exporting = threading.RLock()


@contextlib.contextmanager
def one_at_a_time() -> Iterator[None]:
    """Wait for any other thread's export or check. As a decorator, it does so for each call.

    A capture sets torch's global flags and swaps the model's weights, and a check seeds the
    global generators, so neither would be right beside another.
    """
    with _exporting:
        yield


def shared(
    change: Callable[[], AbstractContextManager[None]],
) -> Callable[[], AbstractContextManager[None]]:
    """Have overlapping blocks share a change: the first in makes it, and the last out undoes it."""
    lock, undo, users = threading.Lock(), contextlib.ExitStack(), 0

    @functools.wraps(change)
    @contextlib.contextmanager
    def sharing() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                undo.enter_context(change())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    undo.close()

    return sharing
