"""Export a model to a backend, and check the files against it.

mmrewrite deploy onnxruntime --model timm:resnet18.a1_in1k --input photo.jpg --work-dir out
mmrewrite deploy DEPLOY_CFG MODEL_CFG CHECKPOINT IMAGE --work-dir out     (as in mmdeploy)
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mmrewrite
from mmrewrite.backends.base import get_backend
from mmrewrite.cli import mmdeploy, options, summary
from mmrewrite.cli.terminal import Terminal
from mmrewrite.config import DeployConfig
from mmrewrite.config.task import AUTO, NONE, TaskConfig, read_task_config
from mmrewrite.core.moved_names import explaining_moved_names
from mmrewrite.deploy.sources import Example, SourcedModel
from mmrewrite.deploy.sources.factories import Pipeline
from mmrewrite.deploy.tasks import SourcedTask, find_task
from mmrewrite.errors import ConfigError
from mmrewrite.runtime.tasks.images import IMAGE_SUFFIXES
from mmrewrite.runtime.tasks.loading import TASK_FILE, read_task

if TYPE_CHECKING:
    from mmrewrite.deploy.stages.publish import ExportResult

_Axis = tuple[str | None, int, str]  # the input, if it is named; the axis; its name

_NUMBERED = "The classes have no names, and are numbered. Name them with --labels."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config_options(parser, positional=True)
    parser.add_argument("--work-dir", metavar="DIR", type=Path, required=True, help="for the files")
    options.add_model_options(parser)
    parser.add_argument(
        "--task",
        metavar="NAME|auto|none",
        help="also export the steps around the network, for `mmrewrite run` and `load_task`",
    )
    parser.add_argument(
        "--labels", metavar="FILE", help="the task's classes in the model's order, one a line"
    )
    parser.add_argument(
        "--parts",
        metavar="PATH",
        nargs="+",
        action="extend",
        help="the modules and methods of a pipeline to export; by default the outermost modules",
    )
    parser.add_argument(
        "--dynamic-axes",
        metavar="[INPUT:]AXIS=NAME",
        nargs="+",
        action="extend",
        type=_axis,
        default=[],
        help="let sizes vary, as in 0=batch; INPUT is the first by default, or a PART:INPUT",
    )
    parser.add_argument(
        "--narrow",
        action="store_true",
        default=None,
        help="if the file is right on only part of the size range, deliver it for that part",
    )
    parser.add_argument(
        "--stateful",
        action="store_true",
        default=None,
        help="carry what the model keeps between calls, as further inputs and outputs",
    )
    parser.add_argument(
        "--precision",
        metavar="NAME",
        action="append",
        dest="cfg_options",
        type=lambda name: ("backend_config.precision", name),
        help="fp32, fp16, int8, or for weights alone int8_weights or int4",
    )
    parser.add_argument(
        "--single-file",
        action="append_const",
        dest="cfg_options",
        const=("onnx_config.single_file", True),
        help="keep the weights inside the ONNX file, if they are below 2 GB",
    )
    parser.add_argument(
        "--portable",
        action="append_const",
        dest="cfg_options",
        const=("backend_config.portable", True),
        help="keep the ONNX file to standard operators",
    )
    parser.add_argument(
        "--runtime-version",
        metavar="VERSION",
        action="append",
        dest="cfg_options",
        type=lambda version: ("backend_config.runtime_version", version),
        help="keep the ONNX file to what this release of ONNX Runtime can run, as in 1.23",
    )
    options.add_value_ranges_option(parser)
    parser.add_argument(
        "--check-input",
        "--test-img",
        metavar="FILE_OR_SHAPE",
        nargs="+",
        action="append",
        default=[],
        help="a further input to check, written like --input; repeat the option for more",
    )
    parser.add_argument("--no-check", action="store_true", help="don't run the exported files")
    mmdeploy.add_arguments(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> None:
    terminal.notes(mmdeploy.translate(args))
    with terminal.working(), options.spelling_out_the_model(args):
        config = options.config_from(args, terminal).with_state(args.stateful)
        if reason := get_backend(config.backend).why_unavailable():
            raise ConfigError(reason)
        asked = read_task_config(config, args.task, args.labels)
        model = options.model_from(args, terminal, config)
        config, notes = mmdeploy.with_calibration_data(args, config, model)
        terminal.notes(notes)
        implied = _implied_task(config, model, asked, terminal)
        asked = TaskConfig() if asked.type == NONE else asked
        if isinstance(model.module, Pipeline):
            result = _export_pipeline(args, config, model.module, asked)
        elif args.parts:
            raise ConfigError("--parts is for a pipeline. Have the factory return (app, scenario).")
        elif asked.type and not implied:
            result = _export_task(args, config, model, asked, terminal)
        else:
            result = _export_network(args, config, model, implied, bool(asked.type), terminal)
    written = {file.name for file in result.files}
    if args.dump_info and "deploy.json" not in written and not config.task:
        terminal.notes(["--dump-info is not acted on, as the config has no codebase_config.task."])
    if implied and TASK_FILE in written and _are_numbered(implied.labels):
        terminal.notes([_NUMBERED])
    terminal.notes(mmdeploy.show(result.files) if args.show else ())
    task = read_task(result.work_dir).name if TASK_FILE in written else None
    fitting = [] if implied and not task else [each.name for each in model.tasks]
    summary.show_export(result, args.work_dir, terminal, args.json, task, fitting)


def _implied_task(
    config: DeployConfig, model: SourcedModel, asked: TaskConfig, terminal: Terminal
) -> SourcedTask | None:
    """Return the model's task that `codebase_config.task` names, unless another is asked for."""
    from mmrewrite.deploy.tasks.implied import without_task

    if not config.task or asked.type == NONE:
        return None
    named = next((each for each in model.tasks if each.codebase_task == config.task), None)
    if named and asked.type in (None, AUTO, named.name):
        return find_task(model, named.name, asked.labels or None)
    if not asked.type:
        kind = type(model.module).__name__
        reason = (
            f"There are steps for OpenMMLab's classifiers, segmenters and detectors, and none for "
            f"{config.task} with this {kind}. Call the network on arrays with `load`."
        )
        terminal.notes([without_task(reason)])
    return None


def _export_network(
    args: argparse.Namespace,
    config: DeployConfig,
    model: SourcedModel,
    task: SourcedTask | None,
    is_required: bool,
    terminal: Terminal,
) -> ExportResult:
    """The network's file is the same with and without the `task` that its config implies."""
    from mmrewrite.deploy.export import export_together
    from mmrewrite.deploy.records import Request
    from mmrewrite.deploy.tasks.implied import add_task

    example, *others = (
        options.example_from(config, model, x) for x in (args.input, *args.check_input)
    )
    config = _completed(config, model, example, args.dynamic_axes)
    config = config.with_ranges(dict(args.value_ranges), args.narrow)
    first, *rest = (mmrewrite.Inputs(each.args, dict(each.kwargs)) for each in (example, *others))
    request, check = Request(model.module, first, config, None, rest), not args.no_check
    writers: list[Callable[[Path], list[str]]] = []
    if task:
        given = [*(args.input or config.written_inputs())[:1], *chain(*args.check_input)]
        images = [each for each in given if each.lower().endswith(IMAGE_SUFFIXES)]
        writers.append(lambda folder: add_task(task, request, images, folder, check, is_required))
    if args.dump_info and config.task:
        try:
            writers.append(mmdeploy.sdk_writer(args, config, model))
        except ConfigError as error:
            terminal.notes([f"--dump-info is not acted on. {error}"])

    def finish(folder: Path) -> list[str]:
        return [name for write in writers for name in write(folder)]

    with explaining_moved_names():
        return export_together(
            model.module, [request], args.work_dir, check=check, finish=finish if writers else None
        )


def _export_task(
    args: argparse.Namespace,
    config: DeployConfig,
    model: SourcedModel,
    asked: TaskConfig,
    terminal: Terminal,
) -> ExportResult:
    from mmrewrite.deploy.tasks.export import export_task

    task = find_task(model, asked.type or AUTO, asked.labels or None)
    inputs = [*(args.input or config.written_inputs()), *chain(*args.check_input)]
    config = config.with_ranges(dict(args.value_ranges), args.narrow)
    result = export_task(
        model.module, task, inputs, args.work_dir, config, args.dynamic_axes, not args.no_check
    )
    if task.labels and not asked.labels:
        if _are_numbered(task.labels):
            terminal.notes([_NUMBERED])
        elif config.model_spec(checkpoint=args.checkpoint).checkpoint and not task.codebase_task:
            terminal.notes(
                [
                    f"Labels such as {task.labels[-1]!r} are not the checkpoint's. If it was "
                    "trained on other classes, give --labels."
                ]
            )
    return result


def _are_numbered(labels: Sequence[str]) -> bool:
    return all(re.fullmatch(r"(LABEL_)?\d+", label) for label in labels)


def _export_pipeline(
    args: argparse.Namespace, config: DeployConfig, pipeline: Pipeline, asked: TaskConfig
) -> ExportResult:
    given = {"--task": asked.type, "--input": args.input, "--check-input": args.check_input}
    for flag in (flag for flag, value in {**given, "--no-check": args.no_check}.items() if value):
        raise ConfigError(f"A pipeline is exported and checked on its scenario. Remove {flag}.")
    axes: dict[str, dict[str, dict[int, str]]] = {}
    for where, number, name in args.dynamic_axes:
        part, colon, tensor = (where or "").partition(":")
        if not colon:
            raise ConfigError("For a pipeline, write --dynamic-axes PART:INPUT:AXIS=NAME.")
        axes.setdefault(part, {}).setdefault(tensor, {})[number] = name
    return mmrewrite.export_pipeline(
        *pipeline.given,
        work_dir=args.work_dir,
        parts=args.parts,
        cfg=config.with_ranges(dict(args.value_ranges), args.narrow),
        dynamic_axes=axes,
    )


def _axis(text: str) -> _Axis:
    match = re.fullmatch(r"(?:(.+):)?(-?[0-9]{1,3})=(\w+)", text.strip())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 0=batch or mask:1=length")
    return match[1], int(match[2]), match[3]


def _completed(
    config: DeployConfig, model: SourcedModel, example: Example, asked: list[_Axis]
) -> DeployConfig:
    """Add the axes of `--dynamic-axes`, and what the example says of itself, to the config."""
    given = config.ir.dynamic_axes or _natural_axes(config, example)
    axes = {name: dict(each) for name, each in given.items()}
    for tensor, number, name in asked:
        axes.setdefault(tensor or _first_input(config, model, example), {})[number] = name
    if axes != (config.ir.dynamic_axes or {}):
        config = config.with_ir(dynamic_axes=axes)
    if example.ignored:
        config = config.with_ir(ignored_inputs=(*config.ir.ignored_inputs, *example.ignored))
    return config


def _natural_axes(config: DeployConfig, example: Example) -> dict[str, Any]:
    """Text comes in any length, so its axes vary unless the config or backend says no."""
    axes = example.dynamic_axes
    if not axes or config.ir.dynamic_axes is not None or example.args:
        return {}
    try:
        names = sorted({str(name) for each in axes.values() for name in each.values()})
        get_backend(config.backend).validate(config.build, names)
    except ConfigError:
        return {}
    renamed = dict(zip(example.kwargs, config.ir.input_names, strict=False))
    return {renamed.get(name, name): each for name, each in axes.items()}


def _first_input(config: DeployConfig, model: SourcedModel, example: Example) -> str:
    from mmrewrite.capture.inputs import positional_names

    positional = positional_names(model.module, len(example.args))[: len(example.args)]
    for name in (*config.ir.input_names, *positional, *example.kwargs):
        return name
    raise ConfigError("--dynamic-axes is given, but the model has no input whose axes could vary.")
