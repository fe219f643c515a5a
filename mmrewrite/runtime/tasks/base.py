"""The base class of tasks, and the table of them by name."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, TypeVar

from mmrewrite.core.optional import import_optional
from mmrewrite.core.plugins import load_plugins_until
from mmrewrite.core.targets import find
from mmrewrite.errors import ConfigError, did_you_mean


@dataclass(frozen=True)
class TaskFiles:
    """An opened work directory. `parts` are its runners, by the names that the task gave them."""

    name: str
    folder: Path
    settings: Mapping[str, Any]
    labels: Sequence[str]
    parts: Mapping[str, Callable[..., Any]]


class Task(ABC):
    """A deployed task. Call it with one input for one result, or with a list for a list.

    `name` is the task's, `input_kind` is "image", "text" or "audio", and `labels` are the classes
    in the model's order. Keywords of a call, such as `threshold=`, are those of `answer`.
    """

    input_kind: ClassVar[str]

    def __init__(self, files: TaskFiles):
        self.name, self.labels = files.name, list(files.labels)
        self.settings, self.parts = files.settings, files.parts
        self.command_options: Mapping[str, Any] = {}  # the keywords that `run` starts from

    def __call__(self, inputs: Any, /, **options: Any) -> Any:
        if options:
            self._require_known(options)
        if self.is_batch(inputs):
            return [self.answer(self.read(each, self.settings), **options) for each in inputs]
        return self.answer(self.read(inputs, self.settings), **options)

    def _require_known(self, options: Mapping[str, Any]) -> None:
        _, *known = inspect.signature(self.answer).parameters.values()
        names = [each.name for each in known]
        for name in () if any(x.kind is x.VAR_KEYWORD for x in known) else options.keys() - names:
            hint = did_you_mean(name, names) or f" It takes {', '.join(names) or 'none'}."
            raise ConfigError(f"{self.name} has no option {name!r}.{hint}")

    def __repr__(self) -> str:
        return f"<Task {self.name}: {', '.join(self.parts)}>"

    @classmethod
    def is_batch(cls, inputs: object) -> bool:
        """Say whether a call was given several inputs."""
        return isinstance(inputs, (list, tuple))

    @classmethod
    @abstractmethod
    def read(cls, source: Any, settings: Mapping[str, Any]) -> Any:
        """Decode a path, an array or a text for `answer`, or raise `ConfigError`.

        What it returns must pass through it again unchanged.
        """

    @abstractmethod
    def answer(self, decoded: Any) -> Any:
        """Run the parts on one decoded input, and return plain data."""

    @abstractmethod
    def difference(self, expected: Any, actual: Any) -> float:
        """Say how far apart two results are, from 0 for equal ones to about 1 for unrelated ones.

        What rounding can cause, such as a swap of two nearly equal scores, must count as little.
        """

    def describe(self, result: Any) -> list[str]:
        """Return a result as a few lines for people."""
        return [f"{result!r:.400}"]


_T = TypeVar("_T", bound=type[Task])

# A dotted name is imported on use.
TASKS: dict[str, type[Task] | str] = {
    "image-classification": "mmrewrite.runtime.tasks.vision.ImageClassification",
    "object-detection": "mmrewrite.runtime.tasks.detection.ObjectDetection",
    "image-segmentation": "mmrewrite.runtime.tasks.segmentation.ImageSegmentation",
    "text-classification": "mmrewrite.runtime.tasks.text.TextClassification",
    "sentence-embedding": "mmrewrite.runtime.tasks.text.SentenceEmbedding",
    "text-generation": "mmrewrite.runtime.tasks.generation.task.TextGeneration",
    "speech-recognition": "mmrewrite.runtime.tasks.speech.SpeechRecognition",
}


def register_task(name: str) -> Callable[[_T], _T]:
    """Decorate the `Task` that runs deployments of the task `name`. It must not need torch."""

    def record(task: _T) -> _T:
        TASKS[name] = task
        return task

    return record


def task_class(name: str) -> type[Task]:
    """Return the class of a built-in task or a plugin's, or raise `ConfigError`."""
    load_plugins_until(lambda: name in TASKS)
    if name not in TASKS:
        hint = did_you_mean(name, TASKS) or (
            f" Use one of {', '.join(TASKS)}, or install the plugin that adds it."
        )
        raise ConfigError(f"There is no task {name!r}.{hint}")
    found = TASKS[name]
    return find(found).value if isinstance(found, str) else found


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a library that only some tasks need, or raise a `ConfigError` that names the extra."""
    install = f"'mmrewrite-runtime[{extra}]', or 'mmrewrite[{extra}]' beside PyTorch."
    return import_optional(module, f"This needs {module.partition('.')[0]}", install)
