"""Score a classifier of images or texts on a folder of classes, or on a table."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from mmrewrite.errors import ConfigError
from mmrewrite.evaluation import datasets
from mmrewrite.evaluation.files import Files
from mmrewrite.evaluation.labels import NoLabelFits, distinct, match_labels
from mmrewrite.evaluation.samples import Dataset, DataSpec, Metric, Sample, Scores, known, library
from mmrewrite.runtime.tasks import Task
from mmrewrite.runtime.tasks.classification import Scored

AGREEMENT = "same top class"

_LABEL = {"label": ("label", "labels", "class", "category", "target", "sentiment", "gold label")}
_TOP = 5


def agreement(expected: Sequence[Scored], actual: Sequence[Scored]) -> float:
    """Return 1 if the best classes are the same, and else 0."""
    return float(expected[0]["label"] == actual[0]["label"])


def open_data(task: Task, data: DataSpec) -> Dataset:
    """Open a folder with a folder for each class, or a table of inputs and labels."""
    single = {**datasets.input_role(task), **_LABEL}
    pairs = [{**datasets.PAIR, **_LABEL}] if task.input_kind == "text" else []
    metric = partial(Accuracy, len(task.labels))
    if table := datasets.table_at(data, *pairs, single):
        found = (row.cells["label"] for row in table if "label" in row.cells and not row.problem)
        classes, notes = _classes(task, found, table.path)
        dataset = datasets.from_table(
            task, data, table, "label", lambda cell, _: classes.get(cell), metric, notes
        )
        return replace(dataset, samples=map(_as_one_input, dataset.samples))
    files = Files(data.path, task.input_kind) if os.path.isdir(data.path) else None
    if not files or not any(_folder_of(path, data) for path in files):
        expected = f"a folder with a folder for each class, or a CSV of {','.join(single)}"
        return datasets.unlabelled(task, data, expected)
    folders = filter(None, (_folder_of(path, data) for path in files))
    try:
        classes, notes = _classes(task, folders, data.path)
    except NoLabelFits as error:  # such as photos by year, which still serve for agreement
        return replace(datasets.unlabelled(task, data), unlabelled=str(error))

    def sample(path: Path) -> Sample:
        if folder := _folder_of(path, data):
            return Sample(str(path), [path], known(classes[folder]))
        return Sample(str(path), problem="It is in no class's folder.")

    return Dataset(map(sample, files), len(files), metric, [*files.notes, *notes])


def _folder_of(path: Path, data: DataSpec) -> str | None:
    parts = path.relative_to(data.path).parts
    return parts[0] if len(parts) > 1 else None


def _as_one_input(sample: Sample) -> Sample:
    if len(sample.inputs) != 2:
        return sample
    return replace(sample, inputs=[{"text": sample.inputs[0], "text_pair": sample.inputs[1]}])


def _classes(task: Task, found: Iterable[str], where: Path) -> tuple[Mapping[str, str], list[str]]:
    """Return the label that the task's results have for each of the data's."""
    if not (written := dict.fromkeys(found)):
        return {}, []
    if len(task.labels) < 2:
        raise ConfigError(
            "The model gives one score, and so has no classes to be right about. Give data without "
            "labels and --model, for its agreement with PyTorch."
        )
    indices, notes = match_labels(written, task.labels, where)
    names = distinct(task.labels)
    return {label: names[index] for label, index in indices.items()}, notes


class Accuracy(Metric):
    """Accuracy, top-5 accuracy if there are more classes, and the mean F1 of the data's classes."""

    def __init__(self, classes: int):
        self._metrics, self._classes = library("sklearn.metrics"), classes
        self._confusions: Counter[tuple[str, str]] = Counter()
        self._in_top = 0

    def update(self, truth: str, *results: Sequence[Scored]) -> None:
        best = [each["label"] for each in results[0][:_TOP]]
        self._confusions[truth, best[0]] += 1
        self._in_top += truth in best

    def compute(self) -> Scores:
        true, predicted = zip(*self._confusions, strict=True)
        counts = list(self._confusions.values())
        scores = {"accuracy": self._metrics.accuracy_score(true, predicted, sample_weight=counts)}
        if self._classes > _TOP:
            scores["top-5 accuracy"] = self._in_top / sum(counts)
        scores["macro F1"] = self._metrics.f1_score(
            true, predicted, labels=sorted(set(true)), average="macro", sample_weight=counts
        )
        return scores
