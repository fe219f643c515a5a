"""`task_config`: the task that is deployed with the model, and its labels."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmrewrite.config import values
from mmrewrite.config.documents import read_text
from mmrewrite.config.parse import DeployConfig
from mmrewrite.config.values import List, Name, Section
from mmrewrite.errors import ConfigError
from mmrewrite.runtime.tasks.base import task_class

AUTO, NONE = "auto", "none"


@dataclass(frozen=True)
class TaskConfig(Section):
    """`type` is a task's name, "auto" or "none". `labels` replace the model's own."""

    type: Name | None = None
    labels: List[Name] = ()


def read_task_config(config: DeployConfig, name: str | None, labels: str | None) -> TaskConfig:
    """Read the section, with `--task` and `--labels` in the place of its keys."""
    given: dict[str, Any] = dict(values.mapping(config.raw.get("task_config"), "task_config"))
    given |= {key: x for key, x in (("type", name), ("labels", labels)) if x is not None}
    if isinstance(given.get("labels"), str):
        given["labels"] = _labels_in(config.find(given["labels"]))
    asked = TaskConfig.read(given, "task_config")
    if asked.labels and (asked.type == NONE or not (asked.type or config.task)):
        raise ConfigError("Labels are given, and only a task uses them. Add --task auto.")
    if asked.type and asked.type not in (AUTO, NONE):
        task_class(asked.type)
    return asked


def _labels_in(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).strip().splitlines()]
