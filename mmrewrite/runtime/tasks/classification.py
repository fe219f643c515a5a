"""What image and text classification share: a score for each label, best first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from mmrewrite.errors import ConfigError, ExportError
from mmrewrite.runtime.tasks.base import Task


class Scored(TypedDict):
    label: str
    score: float


def ranked(labels: Sequence[str], scores: np.ndarray, top_k: int | None = None) -> list[Scored]:
    """Pair each label with its score, and return the best `top_k`, or all."""
    if top_k is not None and (type(top_k) is not int or top_k < 1):
        raise ConfigError(f"top_k must be a whole number from 1 up, not {top_k!r}.")
    if len(labels) != len(scores):
        raise ExportError(
            f"There are {len(labels)} labels for {len(scores)} classes. Give one label for each."
        )
    order = np.argsort(-scores, kind="stable")[:top_k].tolist()
    return [{"label": labels[index], "score": float(scores[index])} for index in order]


def label_of(labels: Sequence[str], index: int) -> str:
    """Return the label of a class that the model gave."""
    if not 0 <= index < len(labels):
        raise ExportError(
            f"There are {len(labels)} labels, and the model gave class {index}. Give one label "
            "for each class."
        )
    return labels[index]


class Classification(Task):
    """A task whose result is that of `ranked`."""

    def difference(self, expected: Sequence[Scored], actual: Sequence[Scored]) -> float:
        """Return the largest change in a label's score."""
        theirs, ours = (
            sorted((each["label"], each["score"]) for each in result)
            for result in (expected, actual)
        )
        if [label for label, _ in theirs] != [label for label, _ in ours]:
            return 1.0
        return float(np.max([abs(a[1] - b[1]) for a, b in zip(theirs, ours, strict=True)]))

    def describe(self, result: Sequence[Scored]) -> list[str]:
        return [f"{each['score']:.3f} {each['label']}" for each in result[:5]]
