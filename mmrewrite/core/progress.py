"""Long work says how far it is. Only a listener, such as the command line, shows that."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

Listener = Callable[[str, int | None, int | None], None]

_listener: ContextVar[Listener | None] = ContextVar("mmrewrite_progress", default=None)


def report_progress(label: str, done: int | None = None, total: int | None = None) -> None:
    """Announce a step, or with `done` how many of its `total` items are finished."""
    if listener := _listener.get():
        listener(label, done, total)


@contextlib.contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
