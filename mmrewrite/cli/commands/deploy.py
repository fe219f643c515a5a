"""Export a model to a backend, and check the files against it.

mmrewrite deploy onnxruntime --model timm:resnet18.a1_in1k --input photo.jpg --work-dir out
mmrewrite deploy DEPLOY_CFG MODEL_CFG CHECKPOINT IMAGE --work-dir out     (as in mmdeploy)
"""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import Any

import mmrewrite
from mmrewrite.backends.base import get_backend
from mmrewrite.cli import mmdeploy, options, summary
from mmrewrite.cli.terminal import Terminal
from mmrewrite.config import DeployConfig
from mmrewrite.deploy.model_spec import Subject, example_of
from mmrewrite.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config_options(parser, positional=True)
    parser.add_argument("--work-dir", metavar="DIR", type=Path, required=True, help="for the files")
    options.add_model_options(parser)
    parser.add_argument(
        "--dynamic-axes",
        metavar="[INPUT:]AXIS=NAME",
        nargs="+",
        action="extend",
        type=_axis,
        default=[],
        help="let sizes vary, as in 0=batch; INPUT is the first by default",
    )
    parser.add_argument(
        "--narrow",
        action="store_true",
        default=None,
        help="if the file is right on only part of the size range, deliver it for that part",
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
    options.add_json_option(parser)
    mmdeploy.add_arguments(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> None:
    terminal.notes(mmdeploy.translate(args))
    with terminal.working(), options.spelling_out_the_model(args):
        config = options.config_from(args, terminal)
        if reason := get_backend(config.backend).why_unavailable():
            raise ConfigError(reason)
        subject = options.subject_from(args, terminal, config)
        result = mmrewrite.export(
            subject.model,
            subject.args,
            subject.kwargs,
            work_dir=args.work_dir,
            cfg=_completed(config, subject, args.dynamic_axes),
            check_inputs=_check_inputs(args.check_input, config, subject),
            check=not args.no_check,
            value_ranges=dict(args.value_ranges),
            narrow=args.narrow,
        )
    summary.show_export(result, args.work_dir, terminal, args.json)


def _axis(text: str) -> tuple[str | None, int, str]:
    match = re.fullmatch(r"(?:(.+):)?(-?[0-9]{1,3})=(\w+)", text.strip())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 0=batch or mask:1=length")
    return match[1], int(match[2]), match[3]


def _completed(config: DeployConfig, subject: Subject, asked: list[tuple[Any, int, str]]) -> Any:
    """Put what the options and the example say into the config, where rules look for it."""
    given = config.ir.dynamic_axes or subject.natural_axes(config) or {}
    axes = {name: dict(each) for name, each in given.items()}
    for tensor, number, name in asked:
        axes.setdefault(tensor or subject.first_input(config), {})[number] = name
    added: dict[str, Any] = {} if axes == (config.ir.dynamic_axes or {}) else {"dynamic_axes": axes}
    if subject.example.ignored:
        added["ignored_inputs"] = [*config.ir.ignored_inputs, *subject.example.ignored]
    if added:
        key = "ir_config" if config.raw.get("ir_config") else "onnx_config"
        config.raw[key] = {**(config.raw.get(key) or {}), **added}
    return config.raw


def _check_inputs(given: list[list[str]], config: DeployConfig, subject: Subject) -> list[Any]:
    examples = [example_of(config, subject.source, inputs) for inputs in given]
    return [mmrewrite.Inputs(example.args, example.kwargs) for example in examples]
