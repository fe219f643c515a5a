"""Options that all the integer precisions take."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence

from mmrewrite.errors import ConfigError, did_you_mean

MAX_ERROR = 0.08


def require_number(name: str, value: object, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value <= most:
        raise ConfigError(f"{name} must be a number from 0 to {most}, not {value!r}.")


def matching(names: Sequence[str], patterns: Sequence[str]) -> set[str]:
    """Return the names that `keep_float` matches. Each of its patterns must match one."""
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = [name for name in names if fnmatch.fnmatchcase(name, str(pattern))]
        if not matches:
            hint = did_you_mean(pattern, names) or " Use names from model.named_modules()."
            raise ConfigError(f"No layer matches {pattern!r} in keep_float.{hint}")
        found.update(matches)
    return found


def is_under(name: str, parent: str) -> bool:
    return f"{name}.".startswith(f"{parent}.")
