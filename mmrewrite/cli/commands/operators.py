"""List PyTorch's operators, and say what exports each of them to ONNX."""

from __future__ import annotations

import argparse
import dataclasses

from mmrewrite.cli.options import add_config_options, config_from
from mmrewrite.cli.terminal import Terminal
from mmrewrite.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="part of a name, or a glob")
    parser.add_argument("--backend", help="by default the config's, or that of `export`")
    parser.add_argument("--markdown", action="store_true", help="print the manual's table")
    add_config_options(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> None:
    with terminal.working():
        from mmrewrite.inspection.operators import as_markdown, operator_support

        config = config_from(args, terminal)
        found = operator_support(config.raw, config.backend, args.name)
    if not found:
        raise ConfigError(f"No operator matches {args.name!r}. Try a shorter part of its name.")
    if args.json:
        terminal.json([dataclasses.asdict(entry) for entry in found])
    elif args.markdown:
        print(as_markdown(found, config.backend))
    else:
        terminal.table(
            [
                {
                    "operator": entry.operator,
                    "PyTorch's exporter": entry.stock,
                    "rule": entry.rule or "",
                    "for calls": entry.calls or "",
                }
                for entry in found
            ]
        )
