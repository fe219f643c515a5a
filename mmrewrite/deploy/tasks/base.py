"""What a model's library says about a task: the functions to export, and its own answer."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

from mmrewrite.config.task import AUTO
from mmrewrite.deploy.sources.base import Example, SourcedModel
from mmrewrite.errors import ConfigError, RewriteError, summarize
from mmrewrite.runtime.signature import ValueRange
from mmrewrite.runtime.tasks.base import task_class


@dataclass(frozen=True)
class TaskPart:
    """A module or function to export. The example's `dynamic_axes` are by input name.

    A "step" is a float32 file for ONNX Runtime. A "network" takes the config's backend and
    precision. So does the "model", of which there is at most one: it also takes the config's file
    name, input names and ranges, and is what `load`, `check` and `bench` open. `conditions`, such
    as "height <= 2 * width", limit the sizes that the part takes. Its last `cache` inputs and
    outputs are a key-value cache, which a backend may then keep in its own buffers.
    """

    module: Callable[..., Any]
    example: Example
    role: Literal["model", "network", "step"] = "step"
    check_inputs: Sequence[Example] = ()
    value_ranges: Mapping[str, ValueRange] = field(default_factory=dict)
    output_names: Sequence[str] = ()
    conditions: Sequence[str] = ()
    cache: int = 0


class SourcedTask(ABC):
    """A task that one model fits. Call it as the deployed task, for the library's own answer.

    Making one must be cheap and can't fail, as it is listed in `SourcedModel.tasks` whether or not
    a task was asked for. `name` is that of a registered `Task`, whose `read` decodes the inputs.
    The export is refused if that task's `difference` from `answer` exceeds `tolerance`.

    With a `codebase_task`, the model gives its outputs under the rules for that
    `codebase_config.task`, and a config that names it deploys the task without `--task`.
    """

    name: str
    tolerance: float = 1e-3
    codebase_task: str | None = None
    check_options: ClassVar[Mapping[str, Any]] = {}  # for both answers, when they are compared
    approximation = ""  # what keeps `approximate` from being `answer`, for the report

    def __call__(self, inputs: Any, /, **options: Any) -> Any:
        if task_class(self.name).is_batch(inputs):
            return [self.answer(self.read(each), **options) for each in inputs]
        return self.answer(self.read(inputs), **options)

    def read(self, source: Any) -> Any:
        """Decode a path, an array or a text, as the deployed task does."""
        return task_class(self.name).read(source, self.settings)

    @cached_property
    def labels(self) -> Sequence[str]:
        """The classes, in the model's order. The user's own are assigned to this."""
        return ()

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        """Plain data for `task.json`, which the deployed task gets back."""
        return {}

    def configure(self, cfg: Any, size: tuple[int, int] | None) -> Sequence[str]:
        """Adapt to the deploy config, and to any fixed height and width. Return notes on that."""
        return ()

    def approximate(self, decoded: Any) -> Any:
        """Return what the library makes of only what the network's file is told, or None.

        Where the file's interface can't give `answer`, the deployment must give this.
        """
        return None

    def files(self) -> Mapping[str, bytes]:
        """Return further files for the work directory by name, such as `tokenizer.json`."""
        return {}

    @abstractmethod
    def examples(self) -> Sequence[Any]:
        """Return inputs of several sizes to check the task on. The first is the default example."""

    def check_inputs(self, example: Any) -> Sequence[Any]:
        """Return the inputs to check beside a decoded example: by default the other `examples`."""
        return self.examples()[1:]

    @abstractmethod
    def parts(self, example: Any) -> Mapping[str, TaskPart]:
        """Return the functions to export for a decoded example, by name, in the order of use."""

    @abstractmethod
    def answer(self, decoded: Any) -> Any:
        """Return the library's own result for a decoded input, in the task's format.

        It takes the keywords that the deployed task takes, and must not use the steps of `parts`.
        """


def find_task(
    model: SourcedModel, name: str = AUTO, labels: Sequence[str] | None = None
) -> SourcedTask:
    """Return the model's task of this name, or its best one. `labels` replace the model's own."""
    fitting, kind = [task.name for task in model.tasks], type(model.module).__name__
    if name != AUTO:
        task_class(name)
    if not fitting:
        raise ConfigError(
            f"No task is known for this {kind}, as its preprocessing or its head is unknown. "
            "Deploy it without --task, or have your factory return a SourcedModel with `tasks`."
        )
    if name not in (AUTO, *fitting):
        raise ConfigError(f"This {kind} doesn't fit {name}. Use --task {' or '.join(fitting)}.")
    task = model.tasks[0 if name == AUTO else fitting.index(name)]
    if labels:
        with explaining_failures(task):
            task.labels = require_one_each(labels, len(task.labels))
    return task


@contextlib.contextmanager
def explaining_failures(task: SourcedTask) -> Iterator[None]:
    """Raise what goes wrong in the model or its library as a `ConfigError`."""
    try:
        yield
    except RewriteError:
        raise
    except Exception as error:
        raise ConfigError(
            f"Running the model for {task.name} failed in PyTorch ({summarize(error)}). Check that "
            "it takes what its library's preprocessing gives, or deploy it without --task."
        ) from error


def require_one_each(labels: Sequence[str], count: int) -> list[str]:
    """Return the user's labels, if there is one for each of the model's classes."""
    if len(labels) != count:
        raise ConfigError(
            f"{len(labels)} labels are given, and the model has {count} classes. Give one for "
            "each, in the model's order."
        )
    return list(labels)
