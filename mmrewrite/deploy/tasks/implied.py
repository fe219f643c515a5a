"""Add the task that a config implies to a network's export. The network doesn't depend on it."""

from __future__ import annotations

import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mmrewrite.core.progress import report_progress
from mmrewrite.core.sections import add_note
from mmrewrite.deploy.records import Request
from mmrewrite.deploy.tasks.base import SourcedTask, TaskPart, explaining_failures
from mmrewrite.deploy.tasks.checking import StepsMismatch, check_task, reference_rules
from mmrewrite.deploy.tasks.export import export_steps, read_samples, step_request
from mmrewrite.deploy.tasks.reporting import write_pictures
from mmrewrite.errors import ConfigError, ExportError, MismatchError, RewriteError
from mmrewrite.runtime.binding import check_shapes
from mmrewrite.runtime.manifest import read_manifest
from mmrewrite.runtime.signature import Signature
from mmrewrite.runtime.tasks.loading import LABELS_FILE, STEPS, TASK_FILE, StoredTask, write_task


def add_task(
    task: SourcedTask,
    network: Request,
    inputs: Sequence[Any],
    folder: Path,
    check: bool,
    is_required: bool,
) -> list[str]:
    """Write an image task's files beside the staged network, and return their names.

    Unless the task `is_required`, a fault in its steps becomes a note, and nothing is written.
    """
    may_be_network = False
    try:
        samples, written = _write(task, network, inputs, folder, check)
        if check:
            may_be_network = True
            comparisons = check_task(task, {"network": network}, folder, samples)
            shown = comparisons[1 if len(inputs) > 1 else 0]
            written += write_pictures(folder, network.config.backend, shown, task.labels)
    except RewriteError as error:
        is_mismatch = isinstance(error, MismatchError) and not isinstance(error, StepsMismatch)
        if is_required or (may_be_network and is_mismatch):
            raise
        shutil.rmtree(folder / STEPS, ignore_errors=True)
        for name in (TASK_FILE, LABELS_FILE):
            (folder / name).unlink(missing_ok=True)
        add_note(without_task(re.sub(r"\s*[^.\n]*without --task[^.]*\.", "", str(error))))
        return []
    return written


def without_task(reason: str) -> str:
    """Return the note for a work directory that holds the network alone."""
    return (
        f"`run`, `eval` and `load_task` won't work here, as only the network is exported. {reason}"
    )


def _write(
    task: SourcedTask, network: Request, inputs: Sequence[Any], folder: Path, check: bool
) -> tuple[list[Any], list[str]]:
    config = network.config
    if config.partition:
        raise ConfigError("A task runs the whole model, and partition_config cuts it.")
    report_progress(f"Preparing the steps of {task.name}")
    signature = read_manifest(folder).part().signature
    with explaining_failures(task), torch.no_grad(), reference_rules(network):
        notes = task.configure(config.raw, _fixed_size(signature))
        samples = read_samples(task, inputs)
        parts = task.parts(samples[0])
        given = max(len(inputs), 1)
        samples[given:] = [x for x in samples[given:] if _fits(signature, parts["preprocess"], x)]
        stored = StoredTask(task.name, {}, task.settings, task.labels)
    steps = [step_request(name, x, config) for name, x in parts.items() if x.role == "step"]
    stems = {name: f"{STEPS}/{name}" for name in parts} | {"network": config.build.stem}
    written = export_steps(network.model, steps, folder, check)
    for note in notes:
        add_note(note)
    return samples, [*write_task(folder, replace(stored, parts=stems)), *written]


def _fixed_size(signature: Signature) -> tuple[int, int] | None:
    shape = signature.inputs[0].shape
    if len(shape) != 4:
        raise ConfigError(f"The network takes {list(shape)}, which is no batch of images.")
    height, width = shape[2:]
    return (height, width) if isinstance(height, int) and isinstance(width, int) else None


def _fits(signature: Signature, preprocess: TaskPart, image: Any) -> bool:
    """The config's range of sizes may leave out a test picture."""
    try:
        check_shapes(signature, list(preprocess.module(torch.tensor(image)).values()))
    except ExportError:
        return False
    return True
