"""Check a work directory, or any ONNX file, against its model.

Without --input, a work directory is checked on values like those of its export. Exits with 1 if
the files don't give the model's results.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import mmrewrite
from mmrewrite.cli import options, summary
from mmrewrite.cli.terminal import Terminal
from mmrewrite.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="DIR", type=Path, help="a work directory or an ONNX file")
    parser.add_argument("--part", help="which file of a model that was cut")
    options.add_model_options(parser)
    options.add_config_options(parser)
    options.add_value_ranges_option(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> None:
    if not os.path.exists(args.target):
        raise ConfigError(f"{args.target} doesn't exist. Give a work directory or an ONNX file.")
    with terminal.working(), options.spelling_out_the_model(args):
        config = options.config_from(args, terminal)
        model = options.model_from(args, terminal, config)
        inputs = None
        if args.input or not args.target.is_dir():
            example = options.example_from(config, model, args.input)
            inputs = mmrewrite.Inputs(example.args, example.kwargs)
        report = mmrewrite.check(
            model.module,
            args.target,
            inputs,
            cfg=config,
            part=args.part,
            trust_code=args.trust_code,
            value_ranges=dict(args.value_ranges),
        )
    summary.show_check(report, args.target, terminal, args.json)
