"""Long work says how far it is. Only a listener, such as the command line, shows that."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from mmrewrite.core.time_limits import check_deadline

Listener = Callable[[str, int | None, int | None], None]

_listener: ContextVar[Listener | None] = ContextVar("mmrewrite_progress", default=None)


def report_progress(label: str, done: int | None = None, total: int | None = None) -> None:
    """Announce a step, or with `done` how many of its `total` items are finished.

    Work under a time budget that has run out ends here.
    """
    check_deadline()
    if listener := _listener.get():
        listener(label, done, total)


def report_failure(text: str) -> None:
    """Tell of a failure before its error is ready: to the listener, or else in the log."""
    if listener := _listener.get():
        listener(text, None, None)
    else:
        logging.getLogger("mmrewrite").warning(text)


@contextlib.contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
