"""Run a deployment, and PyTorch beside it, over a data set, and keep only the scores."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mmrewrite.core.progress import report_progress
from mmrewrite.errors import ConfigError, RewriteError
from mmrewrite.evaluation import (
    classification,
    datasets,
    detection,
    segmentation,
    similarity,
    speech,
)
from mmrewrite.evaluation.answering import call_with_options
from mmrewrite.evaluation.labels import distinct
from mmrewrite.evaluation.samples import Dataset, DataSpec, Sample, Scores
from mmrewrite.runtime.tasks import Task

if TYPE_CHECKING:
    from mmrewrite.deploy.tasks import SourcedTask

# Each has `open_data(task, data)`, `agreement(expected, actual)`, and its name, `AGREEMENT`.
_BY_TASK: Mapping[str, ModuleType] = {
    "image-classification": classification,
    "text-classification": classification,
    "object-detection": detection,
    "image-segmentation": segmentation,
    "sentence-embedding": similarity,
    "speech-recognition": speech,
}
_MOST_DIFFERENT = 5


@dataclass(frozen=True)
class Skipped:
    """A sample that is in no score, and why."""

    input: str
    reason: str


@dataclass(frozen=True)
class Difference:
    """How far apart the two sides are on an input, from 0 to about 1, and what each answered."""

    input: str
    difference: float
    pytorch: Sequence[str]
    deployment: Sequence[str]


@dataclass
class Agreement:
    """`value` is the mean over the inputs of what `measure` names. 1 is full agreement."""

    measure: str
    value: float = 0.0
    inputs: int = 0
    most_different: list[Difference] = field(default_factory=list)


@dataclass(frozen=True)
class Evaluation:
    """`scores` are by side, "deployment" and "pytorch", on the same `scored` samples."""

    task: str
    scored: int
    scores: Mapping[str, Scores]
    agreement: Agreement | None
    skipped: Sequence[Skipped]
    notes: Sequence[str]


def open_data(task: Task, data: DataSpec, has_reference: bool) -> Dataset:
    """Open the data and match its labels. Raises `ConfigError` if it can give no score."""
    for path in filter(None, (data.path, data.root)):
        if not os.path.exists(path):
            raise ConfigError(f"{path} doesn't exist. Check the path of the data.")
    report_progress(f"Reading {data.path}")
    kind = _BY_TASK.get(task.name)
    dataset = kind.open_data(task, data) if kind else datasets.unlabelled(task, data)
    if not (dataset.metric or has_reference):
        lack = dataset.unlabelled or f"No metric is known for {task.name}."
        raise ConfigError(f"{lack} Or add --model, for the deployment's agreement with PyTorch.")
    return dataset


def evaluate(
    task: Task,
    dataset: Dataset,
    reference: SourcedTask | None = None,
    options: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Score `task` on the data, and `reference` too if given. `options` are for their `answer`."""
    task = _with_distinct_labels(task)
    options = options or {}
    sides = {"deployment": _Side(lambda x: task.read(x, task.settings), task.answer)}
    if reference:
        sides["pytorch"] = _in_pytorch(reference, task)
    metrics = {name: dataset.metric() for name in sides} if dataset.metric else {}
    comparison = _Comparison(task, dataset, options) if reference else None
    scored, skipped = 0, []
    for sample in _with_progress(dataset):
        try:
            truth, results = _answers(sample, sides, {**dataset.options, **options})
        except RewriteError as error:
            skipped.append(Skipped(sample.name, str(error)))
            continue
        scored += 1
        for name, metric in metrics.items():
            metric.update(truth, *results[name])
        if comparison:
            comparison.update(sample.name, results["pytorch"], results["deployment"])
    if not scored:
        first = f" {skipped[0].input}: {skipped[0].reason}" if skipped else ""
        hint = " --data-root names the folder of the files." * ("There is no" in first)
        raise ConfigError(f"None of the {len(skipped)} samples could be scored.{first}{hint}")
    scores = {side: {k: float(x) for k, x in m.compute().items()} for side, m in metrics.items()}
    notes = [*dataset.notes, *filter(None, [dataset.unlabelled])]
    if scores and not scores["deployment"]:
        notes.append("No score is defined on these samples. Give more, with several answers.")
    agreement = comparison.agreement if comparison else None
    return Evaluation(task.name, scored, scores, agreement, skipped, notes)


@dataclass(frozen=True)
class _Side:
    read: Callable[[object], object]
    answer: Callable[..., object]


def _with_distinct_labels(task: Task) -> Task:
    """Results name a class by its label alone, so no two classes may share one."""
    task = copy.copy(task)
    task.labels = distinct(task.labels)
    return task


def _in_pytorch(reference: SourcedTask, task: Task) -> _Side:
    import torch

    if len(reference.labels) != len(task.labels):
        raise ConfigError(
            f"The model has {len(reference.labels)} classes, and the deployment has "
            f"{len(task.labels)}. Give the model and the options that it was exported with."
        )
    reference = copy.copy(reference)
    reference.labels = task.labels
    return _Side(reference.read, torch.no_grad()(reference.answer))


def _with_progress(dataset: Dataset) -> Iterator[Sample]:
    for done, sample in enumerate(dataset.samples):
        report_progress(f"Scoring {dataset.size} samples", done, dataset.size)
        yield sample


def _answers(
    sample: Sample, sides: Mapping[str, _Side], options: Mapping[str, Any]
) -> tuple[object, dict[str, list[object]]]:
    """Return the right answer, and each side's result for each of the sample's inputs."""
    if sample.problem:
        raise ConfigError(sample.problem)
    decoded = {name: [side.read(x) for x in sample.inputs] for name, side in sides.items()}
    return sample.truth(decoded["deployment"][0]), {
        name: [call_with_options(side.answer, x, options) for x in decoded[name]]
        for name, side in sides.items()
    }


class _Comparison:
    """The running agreement of the two sides, and the inputs on which they differ most."""

    def __init__(self, task: Task, dataset: Dataset, options: Mapping[str, Any]):
        self._task, self._kind = task, _BY_TASK.get(task.name)
        self.agreement = Agreement(self._kind.AGREEMENT if self._kind else "1 - difference")
        # The boxes that were asked for only to draw the curve are not what the deployment answers.
        is_lowered = "threshold" in dataset.options.keys() - options.keys()
        self._threshold = task.settings.get("threshold") if is_lowered else None

    def update(self, name: str, theirs: Sequence[Any], ours: Sequence[Any]) -> None:
        total, differences = self.agreement, []
        for expected, actual in zip(map(self._usual, theirs), map(self._usual, ours), strict=True):
            difference = self._task.difference(expected, actual)
            value = self._kind.agreement(expected, actual) if self._kind else 1 - difference
            if not math.isfinite(difference + value):
                difference, value = 1.0, 0.0
            total.inputs += 1
            total.value += (value - total.value) / total.inputs
            differences.append((difference, expected, actual))
        difference, *results = max(differences, key=lambda each: each[0])
        worst = total.most_different
        if difference > (worst[-1].difference if len(worst) == _MOST_DIFFERENT else 0):
            worst.append(Difference(name, float(difference), *map(self._task.describe, results)))
            worst.sort(key=lambda each: -each.difference)
            del worst[_MOST_DIFFERENT:]

    def _usual(self, result: Any) -> Any:
        if self._threshold is None:
            return result
        return [each for each in result if each["score"] > self._threshold]
