"""Score sentence embeddings by how well their cosines follow the scores of sentence pairs."""

from __future__ import annotations

import contextlib
import math
import unicodedata
from array import array
from collections.abc import Sequence

import numpy as np

from mmrewrite.errors import ConfigError
from mmrewrite.evaluation import datasets
from mmrewrite.evaluation.samples import Dataset, DataSpec, Metric, Scores, library
from mmrewrite.runtime.tasks import Task

AGREEMENT = "mean cosine"

_SCORE = {"score": ("score", "similarity", "similarity score", "relatedness score", "label")}


def agreement(expected: Sequence[float], actual: Sequence[float]) -> float:
    """Return the cosine of two vectors, or 0 if one has no direction or their sizes differ."""
    lengths = np.linalg.norm(expected) * np.linalg.norm(actual)
    fits = lengths and len(expected) == len(actual)
    return float(np.dot(expected, actual) / lengths) if fits else 0.0


def open_data(task: Task, data: DataSpec) -> Dataset:
    """Open a table of sentence pairs and their scores, or of single texts."""
    table = datasets.table_at(data, {**datasets.PAIR, **_SCORE}, datasets.input_role(task))
    if table is None or "text" in table.headings:
        return datasets.unlabelled(task, data, "a CSV of sentence1,sentence2,score")
    return datasets.from_table(task, data, table, "score", _number, Correlation)


def _number(cell: str, decoded: object) -> float:
    plain = unicodedata.normalize("NFKC", cell).replace(",", ".").replace("\u2212", "-")
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(plain)):
            return number
    raise ConfigError(f"Its score {cell!r:.50} is not a number.")


class Correlation(Metric):
    """Spearman's and Pearson's correlation. Ranking needs all pairs, at 16 bytes each."""

    def __init__(self) -> None:
        self._stats = library("scipy.stats")
        self._given, self._cosines = array("d"), array("d")

    def update(self, truth: float, *results: Sequence[float]) -> None:
        self._given.append(truth)
        self._cosines.append(agreement(*results))

    def compute(self) -> Scores:
        if not (np.ptp(self._given) and np.ptp(self._cosines)):
            return {}
        tests = {"Spearman": self._stats.spearmanr, "Pearson": self._stats.pearsonr}
        return {name: test(self._given, self._cosines).statistic for name, test in tests.items()}
