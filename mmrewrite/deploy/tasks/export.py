"""Export a task's parts as one deployment, and write the task's files beside them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mmrewrite.capture.inputs import Inputs, as_module, positional_names
from mmrewrite.config import DeployConfig, IrConfig
from mmrewrite.core.progress import report_progress
from mmrewrite.deploy.export import export_together
from mmrewrite.deploy.records import Request
from mmrewrite.deploy.stages.publish import ExportResult
from mmrewrite.deploy.tasks.base import SourcedTask, TaskPart
from mmrewrite.deploy.tasks.checking import check_task
from mmrewrite.errors import ConfigError
from mmrewrite.runtime.tasks.loading import StoredTask, write_task

FurtherAxis = tuple[str | None, int, str]  # the model's input, or its first; the axis; its name


def export_task(
    model: torch.nn.Module,
    task: SourcedTask,
    inputs: Sequence[Any],
    work_dir: str | os.PathLike[str],
    config: DeployConfig,
    axes: Sequence[FurtherAxis] = (),
    check: bool = True,
) -> ExportResult:
    """Export `model` for one of its tasks, and check the whole against the library's answers.

    `inputs` are paths, arrays or texts. The first is the example, and the task's own follow them.
    """
    if config.partition:
        raise ConfigError("A task runs the whole model. Remove partition_config, or --task.")
    report_progress(f"Preparing the steps of {task.name}")
    samples = [task.read(_as_written(each)) for each in (*inputs, *task.examples())]
    with torch.no_grad():
        parts = task.parts(samples[0])
    requests = {name: _request(name, part, config, axes) for name, part in parts.items()}
    stems = {name: request.config.build.stem for name, request in requests.items()}
    if len(set(stems.values())) < len(stems):
        raise ConfigError(f"The task has a step named {config.build.stem}. Change save_file.")

    def finish(folder: Path) -> list[str]:
        files = task.files()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        written = write_task(folder, StoredTask(task.name, stems, task.settings, task.labels))
        if check:
            check_task(task, parts, folder, samples, config.build.precision)
        return [*written, *files]

    # The work directory's first file is the model's, and the report names the first's precision.
    ordered = sorted(parts, key=lambda name: ("model", "network", "step").index(parts[name].role))
    in_order = [requests[name] for name in ordered]
    return export_together(model, in_order, work_dir, check=check, finish=finish)


def _as_written(given: Any) -> Any:
    return given.removeprefix("text:") if isinstance(given, str) else given


def _request(
    name: str, part: TaskPart, config: DeployConfig, further: Sequence[FurtherAxis]
) -> Request:
    module, example = as_module(part.module), Inputs(part.example.args, part.example.kwargs)
    if part.role != "model":
        ir = IrConfig(config.ir.opset_version, optimize=config.ir.optimize, stem=name)
        build = replace(config.build, stem=name)
        config = replace(config, ir=ir, build=build, ranges={}, task=None)
    if part.role == "step":
        config = replace(config, build=replace(config.build, precision="fp32"), calib=None)
    own = [*positional_names(module, len(example.args))[: len(example.args)], *example.kwargs]
    renamed = dict(zip(own, config.ir.input_names, strict=False))
    axes = {renamed.get(key, key): dict(each) for key, each in part.example.dynamic_axes.items()}
    for key, each in (config.ir.dynamic_axes or {}).items():
        axes.setdefault(key, {}).update(each)
    for tensor, number, axis in further if part.role == "model" else ():
        axes.setdefault(tensor or renamed.get(own[0], own[0]), {})[number] = axis
    ranges = {renamed.get(key, key): each for key, each in part.value_ranges.items()}
    ir = replace(
        config.ir,
        dynamic_axes=axes,
        value_ranges={**ranges, **config.ir.value_ranges},
        ignored_inputs=(*config.ir.ignored_inputs, *part.example.ignored),
        output_names=config.ir.output_names or tuple(part.output_names),
    )
    checks = [Inputs(each.args, each.kwargs) for each in part.check_inputs]
    return Request(
        module, example, replace(config, ir=ir), None, checks, is_piece=part.role != "model"
    )
