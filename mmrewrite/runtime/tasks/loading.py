"""`task.json`, and `load_task`, which opens a work directory that has one."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mmrewrite.errors import ExportError, summarize
from mmrewrite.runtime.manifest import deployment_in, read_manifest, require_format
from mmrewrite.runtime.runner import load
from mmrewrite.runtime.tasks.base import Task, TaskFiles, task_class

FORMAT_VERSION = 1
TASK_FILE, LABELS_FILE = "task.json", "labels.json"

STEPS = "steps"  # the folder with the steps' own deployment, if the network's backend is another

_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class StoredTask:
    """`parts` maps the task's name for each function to the manifest's, in the order of use."""

    name: str
    parts: Mapping[str, str]
    settings: Mapping[str, Any]
    labels: Sequence[str]


def write_task(folder: Path, task: StoredTask) -> list[str]:
    """Write `task.json`, and the labels if there are any. Return the files' names."""
    fields = {
        "format_version": FORMAT_VERSION,
        "task": task.name,
        "parts": dict(task.parts),
        "settings": dict(task.settings),
        "labels": LABELS_FILE if task.labels else None,
    }
    contents = {TASK_FILE: fields, **({LABELS_FILE: list(task.labels)} if task.labels else {})}
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    return list(contents)


def read_task(folder: Path) -> StoredTask:
    """Read and validate what `write_task` wrote. Raises `ExportError` if it can't be used."""
    path = folder / TASK_FILE
    if not path.is_file():
        if TASK_FILE in read_manifest(folder).files:
            raise ExportError(f"{path} is missing. Copy the whole work directory.")
        raise ExportError(
            f"{folder} was exported without a task. Deploy it again with --task auto, or call "
            "the network on arrays with `load`."
        )
    try:
        fields = json.loads(path.read_bytes())
        require_format(path, fields["format_version"], FORMAT_VERSION)
        task, parts, settings = fields["task"], fields["parts"], fields["settings"]
        is_whole = fields["labels"] in (None, LABELS_FILE)
        if not (is_whole and isinstance(settings, dict) and _are_names([task, *parts.values()])):
            raise ValueError("a field has a wrong value")
        labels = json.loads((path := folder / LABELS_FILE).read_bytes()) if fields["labels"] else []
        if not _are_names(labels):
            raise ValueError("it is not a list of names")
    except _DAMAGE as error:
        raise ExportError(
            f"{path} is missing or damaged ({summarize(error)}). Copy it again, or export again."
        ) from error
    return StoredTask(task, parts, settings, labels)


def _are_names(names: object) -> bool:
    return isinstance(names, list) and all(isinstance(name, str) for name in names)


def load_task(
    work_dir: str | os.PathLike[str], *, threads: int | None = None, trust_code: bool = False
) -> Task:
    """Open a deployment that was exported with a task, and return a function of its raw inputs.

    That takes a path, an array or a text, or a list of them, and gives plain data. The options
    are those of `load`.
    """
    folder = deployment_in(Path(work_dir).expanduser())
    return open_task(folder, partial(load, threads=threads, trust_code=trust_code))


def open_task(folder: Path, open_part: Callable[..., Callable[..., Any]]) -> Task:
    """Return the task in `folder`, around the runners that `open_part(folder, part=)` gives."""
    stored = read_task(folder)
    kind, parts = task_class(stored.name), {}
    for name, part in stored.parts.items():
        stem = part.removeprefix(f"{STEPS}/")
        parts[name] = open_part(folder if stem == part else folder / STEPS, part=stem)
    try:
        return kind(TaskFiles(stored.name, folder, stored.settings, stored.labels, parts))
    except _DAMAGE as error:
        raise ExportError(
            f"The task's files in {folder} are missing or damaged ({summarize(error)}). Copy the "
            "whole work directory again, or export again."
        ) from error
