"""Every error that mmrewrite raises on purpose."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any


class RewriteError(Exception):
    """Base class of mmrewrite's errors. The message names the cause and the next step."""


class RuleError(RewriteError):
    """A rule is malformed, has no target, or conflicts with another."""


class ConfigError(RewriteError):
    """An option, a config or a file that one of them names can't be used."""


class ExportError(RewriteError):
    """The model could not be exported, or its deployment can't be opened or run."""


class MismatchError(ExportError):
    """The exported files don't give the original model's results.

    `culprits` names the rules at fault, and is empty if none is. `stage` is where the difference
    came in: "rules", "capture", "conversion" or "runtime", or None if that is unknown.
    `report` is the report of the failed check, and `evidence` the folder that holds the files
    and the input on which they fail.
    """

    report: Any = None
    evidence: Path | None = None

    def __init__(self, message: str, culprits: Sequence[str] = (), stage: str | None = None):
        super().__init__(message)
        self.culprits = list(culprits)
        self.stage = stage


def did_you_mean(name: object, known: Iterable[object]) -> str:
    """Return " Did you mean 'x'?" for the known name nearest to `name`, or "" if none is near."""
    nearest = difflib.get_close_matches(str(name), [str(item) for item in known], n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_few(items: Sequence[str], shown: int = 4, separator: str = ", ") -> str:
    """Join the first items and count the rest, as in "a, b and 7 more"."""
    more = f" and {len(items) - shown} more" if len(items) > shown else ""
    return separator.join(items[:shown]) + more


def summarize(error: BaseException, limit: int = 400) -> str:
    """Return the type and first paragraph of someone else's exception, on one line."""
    text = " ".join(str(error).strip().split("\n\n")[0].split())
    text = text if len(text) <= limit else text[:limit] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
