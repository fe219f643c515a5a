"""What every task's evaluation is made of: samples, a data set of them, and a running metric."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from mmrewrite.core.optional import import_optional

Scores = dict[str, float]


@dataclass(frozen=True)
class DataSpec:
    """Where the data is, and how to read it. The fields are the flags of `mmrewrite eval`."""

    path: Path
    root: Path | None = None
    columns: Sequence[str] = ()
    reduce_zero_label: bool = False


@dataclass(frozen=True)
class Sample:
    """One input of a task, or two that are scored as a pair, with the right answer.

    `truth` is called with the decoded first input, and raises `ConfigError` if the answer can't be
    read or doesn't fit that. `problem` says why the sample can't be used, if that is known already.
    """

    name: str
    inputs: Sequence[object] = ()
    truth: Callable[[Any], object] = lambda decoded: None
    problem: str | None = None


def known(truth: object) -> Callable[[Any], object]:
    """Return the `Sample.truth` of an answer that needs no reading."""
    return lambda decoded: truth


class Metric(ABC):
    """Scores over a stream of samples. It keeps counts, and never an input or a result."""

    @abstractmethod
    def update(self, truth: Any, *results: Any) -> None:
        """Count one sample, given the result for each of its inputs."""

    @abstractmethod
    def compute(self) -> Scores:
        """Return the scores so far by name, without those that are undefined."""


@dataclass(frozen=True)
class Dataset:
    """`samples` are read as they are used. `metric` makes a new `Metric`, if there are labels.

    Without labels, `unlabelled` says what is missing. `options` are for the task's `answer`.
    """

    samples: Iterable[Sample]
    size: int
    metric: Callable[[], Metric] | None = None
    notes: Sequence[str] = ()
    unlabelled: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)


def library(module: str) -> ModuleType:
    """Import a library of the `eval` extra, or raise a `ConfigError` that names the extra."""
    need = f"Scoring this needs {module.partition('.')[0]}"
    return import_optional(module, need, "'mmrewrite[eval]'")
