"""Compare deployments, and with --model eager PyTorch, on latency, size and error.

All take turns on one input. Without --input, it is like the example of the first deployment. The
error is the largest difference from the first row's outputs, as a share of their scale.
"""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

from mmrewrite.cli import options
from mmrewrite.cli.terminal import Terminal
from mmrewrite.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", type=Path, nargs="+", help="work directories")
    parser.add_argument("--runs", type=int, default=50, help="timed calls of each (default: 50)")
    parser.add_argument("--threads", type=int, help="threads for each (default: the runtime's)")
    parser.add_argument("--part", help="which file of a model that was cut")
    options.add_model_options(parser)
    options.add_config_options(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> None:
    with terminal.working():
        from mmrewrite import Inputs
        from mmrewrite.inspection.timing import compare_deployments

        module = inputs = None
        if args.model or args.config:
            config = options.config_from(args, terminal)
            model = options.model_from(args, terminal, config)
            module = model.module
            if args.input:
                example = options.example_from(config, model, args.input)
                inputs = Inputs(example.args, example.kwargs)
        elif args.input or args.checkpoint or args.checkpoint_key:
            raise ConfigError("--input and --checkpoint are read for a model. Give --model too.")
        given = {key: getattr(args, key) for key in ("runs", "threads", "part", "trust_code")}
        timings = compare_deployments(args.folders, module, inputs, **given)
    if args.json:
        terminal.json([dataclasses.asdict(timing) for timing in timings])
        return
    terminal.table(
        [
            {
                "name": each.name,
                "backend": each.backend,
                "precision": each.precision,
                "median ms": f"{each.median_ms:.3f}",
                "p95 ms": f"{each.p95_ms:.3f}",
                "size MiB": f"{each.size_bytes / 2**20:.2f}",
                "error": _error(each.error) if row else "reference",
            }
            for row, each in enumerate(timings)
        ]
    )


def _error(error: float | None) -> str:
    return "not comparable" if error is None else f"{error:.1e}"
