"""Export a task's parts as one deployment, and write the task's files beside them."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mmrewrite.backends import DEFAULT_BACKEND
from mmrewrite.capture.inputs import Inputs, as_module
from mmrewrite.capture.signature import describe_inputs
from mmrewrite.config import DeployConfig, IrConfig, parse_config
from mmrewrite.config.calibration import WEIGHT_BITS
from mmrewrite.config.documents import read_text
from mmrewrite.core.progress import report_progress
from mmrewrite.core.sections import Section, add_section
from mmrewrite.deploy.export import export_together
from mmrewrite.deploy.records import Request
from mmrewrite.deploy.sources.shapes import parse_shape
from mmrewrite.deploy.stages.publish import ExportResult
from mmrewrite.deploy.tasks.base import SourcedTask, TaskPart, explaining_failures
from mmrewrite.deploy.tasks.checking import check_task, reference_rules
from mmrewrite.deploy.tasks.genai import write_genai_config
from mmrewrite.errors import ConfigError
from mmrewrite.onnx.releases import Limits
from mmrewrite.runtime.tasks.base import task_class
from mmrewrite.runtime.tasks.loading import STEPS, StoredTask, write_task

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
    if config.ir.input_shape:
        raise ConfigError(
            "A task sizes its inputs as the model's library does. Remove input_shape, or --task."
        )
    report_progress(f"Preparing the steps of {task.name}")
    rules: AbstractContextManager[Any] = contextlib.nullcontext()
    if task.codebase_task:
        config = _with_codebase_task(config, task.codebase_task)
        rules = reference_rules(Request(model, Inputs((), {}), config))
    with explaining_failures(task), torch.no_grad(), rules:
        task.configure(config.raw, None)
        samples = read_samples(task, inputs)
        parts = task.parts(samples[0])
        stored = StoredTask(task.name, {}, task.settings, task.labels)
    # The work directory's first file is the model's, and the report names the first's precision.
    ordered = sorted(parts, key=lambda name: ("model", "network", "step").index(parts[name].role))
    requests = {name: _request(name, parts[name], config, axes) for name in ordered}
    networks = {name: each for name, each in requests.items() if parts[name].role != "step"}
    precision, has_data = config.build.precision, (config.calib or {}).get("data") is not None
    if len(networks) > 1 and (precision == "int8" or (precision in WEIGHT_BITS and has_data)):
        raise ConfigError(
            f"{task.name} has several networks ({', '.join(networks)}), and calib_config.data can "
            "calibrate only one. Use fp16, or int8_weights or int4 without data, or export the "
            "model as a pipeline."
        )
    apart = [] if _holds_steps(config) else [requests[x] for x in ordered if x not in networks]
    here = [each for each in requests.values() if each not in apart]
    stems = {
        name: (f"{STEPS}/" if requests[name] in apart else "") + requests[name].config.build.stem
        for name in parts
    }
    if len(set(stems.values())) < len(stems):
        raise ConfigError(f"The task has a step named {config.build.stem}. Change save_file.")

    def finish(folder: Path) -> list[str]:
        files = task.files()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        written = [*write_task(folder, replace(stored, parts=stems)), *files]
        if task.name == "text-generation" and config.backend == DEFAULT_BACKEND:
            written += write_genai_config(folder, task.settings)
        if apart:
            written += export_steps(model, apart, folder, check)
        if check:
            check_task(task, networks, folder, samples)
        return written

    return export_together(model, here, work_dir, check=check, finish=finish)


def export_steps(model: Any, steps: Sequence[Request], folder: Path, check: bool) -> list[str]:
    """Export steps as a deployment of their own inside `folder`, and return its files' names."""
    result = export_together(model, steps, folder / STEPS, check=check)
    text = f"The steps run in ONNX Runtime, on the CPU. Their report is {STEPS}/report.html."
    add_section(Section("Steps", [text], not_run=result.report.not_run))
    return [f"{STEPS}/{file.name}" for file in result.files]


def step_request(name: str, part: TaskPart, config: DeployConfig) -> Request:
    """Return the request for a step that takes only the rules and the `Limits` of the config."""
    return _request(name, part, _plain(config), ())


def read_samples(task: SourcedTask, inputs: Sequence[Any]) -> list[Any]:
    """Decode the user's inputs, or else the task's example, and then the task's further ones."""
    samples = [_read(task, each) for each in inputs] or [task.read(task.examples()[0])]
    return [*samples, *map(task.read, task.check_inputs(samples[0]))]


def _with_codebase_task(config: DeployConfig, name: str) -> DeployConfig:
    raw = copy.copy(config.raw)
    raw["codebase_config"] = {**(raw.get("codebase_config") or {}), "task": name}
    return replace(config, raw=raw, task=name)


def _read(task: SourcedTask, given: Any) -> Any:
    kind = task_class(task.name).input_kind
    if isinstance(given, str) and kind == "text":
        is_file = given.lower().endswith(".txt") and os.path.isfile(given)
        given = read_text(Path(given)).strip() if is_file else given.removeprefix("text:")
    elif isinstance(given, str) and not os.path.exists(given) and parse_shape(given):
        raise ConfigError(
            f"The example of {task.name} is an {kind} file, and {given} is a shape. Give such a "
            "file, or no input at all."
        )
    return task.read(given)


def _request(
    name: str, part: TaskPart, config: DeployConfig, further: Sequence[FurtherAxis]
) -> Request:
    module, example = as_module(part.module), Inputs(part.example.args, part.example.kwargs)
    if part.role != "model":
        ir = IrConfig(config.ir.opset_version, optimize=config.ir.optimize, stem=name)
        build = replace(config.build, stem=name)
        config = replace(config, ir=ir, build=build, ranges={}, task=None)
    if part.role == "step":
        config = _for_step(config)
    own = [spec.name for spec in describe_inputs(module, example)[0].inputs]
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
    config, is_piece = replace(config, ir=ir), part.role != "model"
    request = Request(module, example, config, None, checks, is_piece=is_piece)
    return replace(request, conditions=part.conditions, cache=part.cache)


def _holds_steps(config: DeployConfig) -> bool:
    """Steps need integers, float64 and unbounded sizes, which ONNX Runtime has on the CPU."""
    return config.backend == DEFAULT_BACKEND and "providers" not in config.build.settings


def _for_step(config: DeployConfig) -> DeployConfig:
    if _holds_steps(config):
        return replace(config, build=replace(config.build, precision="fp32"), calib=None)
    stem = config.ir.stem
    plain = _plain(config)
    return replace(plain, ir=IrConfig(stem=stem), build=replace(plain.build, stem=stem))


def _plain(config: DeployConfig) -> DeployConfig:
    limits = {key: x for key, x in config.build.settings.items() if key in Limits.KEYS}
    kept = {"rewrite_config": config.raw.get("rewrite_config"), "backend_config": limits}
    return parse_config(kept, DEFAULT_BACKEND)
