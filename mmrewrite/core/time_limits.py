"""Time limits: reading them from environment variables, and ending a search at one."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from mmrewrite.errors import ConfigError

SEARCH_VARIABLE = "MMREWRITE_SEARCH_TIMEOUT"
SEARCH_SECONDS = 30.0  # for what explains a refusal, once the refusal is certain

_deadline: ContextVar[float] = ContextVar("mmrewrite_deadline", default=float("inf"))


class OutOfTime(BaseException):
    """Leaves the block of a `time_budget`, past all handlers of ordinary errors."""


@dataclass
class Budget:
    ran_out: bool = False


@contextlib.contextmanager
def time_budget(seconds: float) -> Iterator[Budget]:
    """End the block at its first `check_deadline` after `seconds`, or after an outer budget's."""
    budget = Budget()
    token = _deadline.set(min(_deadline.get(), time.monotonic() + seconds))
    try:
        yield budget
    except OutOfTime:
        budget.ran_out = True
    finally:
        _deadline.reset(token)


def check_deadline() -> None:
    """Mark a point at which work can be given up safely."""
    if time.monotonic() > _deadline.get():
        raise OutOfTime


def seconds_in(variable: str) -> float | None:
    """Return the positive number of seconds that `variable` holds, or None if it is unset."""
    text = os.environ.get(variable, "").strip()
    with contextlib.suppress(ValueError):
        if not text or 0 < float(text) < threading.TIMEOUT_MAX:
            return float(text) if text else None
    raise ConfigError(f"{variable} must be a number of seconds, not {text!r}.")
