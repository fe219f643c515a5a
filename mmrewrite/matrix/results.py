"""The outcome of a cell, the file that keeps outcomes, and what counts as a regression."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmrewrite.errors import ConfigError, summarize

FORMAT_VERSION = 1
FILE_NAME = "results.json"
FAILURES = ("refused", "crashed", "timeout")
_MERIT = {"passed": 2, "unchecked": 1}  # any other status has none


@dataclass(frozen=True)
class Result:
    """`status` is "passed", "unchecked", "skipped" or one of `FAILURES`."""

    model: str
    backend: str
    precision: str
    status: str
    message: str = ""
    seconds: float = 0.0
    command: str = ""
    folder: str = ""  # relative to the matrix's own
    fingerprint: str = ""  # empty if a later run should try again
    max_error: float | None = None
    size: int | None = None  # bytes

    @property
    def name(self) -> str:
        """The cell's name in reports, by which it is found in an earlier run."""
        return f"{self.model} on {self.backend} {self.precision}"


def write_results(
    results: Sequence[Result], folder: Path, worse: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Write results.json in one step, and return what it holds. `worse` is from `regressions`."""
    document = {
        "format_version": FORMAT_VERSION,
        "cells": [dataclasses.asdict(result) for result in results],
        "regressions": dict(worse or {}),
    }
    draft = folder / f".{FILE_NAME}.{os.getpid()}"
    draft.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    draft.replace(folder / FILE_NAME)
    return document


def read_results(path: Path) -> dict[str, Result]:
    """Read a results file, or a folder that holds one, by cell name."""
    path = path / FILE_NAME if path.is_dir() else path
    known = {field.name for field in dataclasses.fields(Result)}
    try:
        document = json.loads(path.read_bytes())
        if document["format_version"] > FORMAT_VERSION:
            raise ConfigError(f"{path} was written by a later mmrewrite. Upgrade to read it.")
        results = [
            Result(**{k: cell[k] for k in known & cell.keys()}) for cell in document["cells"]
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{path} doesn't hold a matrix's results ({summarize(error)})."
        ) from error
    return {result.name: result for result in results}


def regressions(results: Sequence[Result], baseline: Mapping[str, Result]) -> dict[str, str]:
    """Map each cell that did better in `baseline` to its status there."""
    return {
        result.name: before.status
        for result in results
        if (before := baseline.get(result.name))
        and _MERIT.get(before.status, 0) > _MERIT.get(result.status, 0)
    }
