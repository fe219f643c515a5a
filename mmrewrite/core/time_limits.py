"""Time limits that the user sets through environment variables."""

from __future__ import annotations

import contextlib
import os
import threading

from mmrewrite.errors import ConfigError


def seconds_in(variable: str) -> float | None:
    """Return the positive number of seconds that `variable` holds, or None if it is unset."""
    text = os.environ.get(variable, "").strip()
    with contextlib.suppress(ValueError):
        if not text or 0 < float(text) < threading.TIMEOUT_MAX:
            return float(text) if text else None
    raise ConfigError(f"{variable} must be a number of seconds, not {text!r}.")
