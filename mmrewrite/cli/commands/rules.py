"""List the rules, and say why each wins or loses on a backend."""

from __future__ import annotations

import argparse
import dataclasses

from mmrewrite.cli.options import add_config_options, config_from
from mmrewrite.cli.terminal import Terminal
from mmrewrite.errors import first_few
from mmrewrite.inspection.verdicts import verdicts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", metavar="TARGET", nargs="?", help="part of a target or a rule's name, or a glob"
    )
    parser.add_argument("--backend", help="by default the config's, or that of `export`")
    add_config_options(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> None:
    backend = vars(args).pop("backend")  # here it may be one that has rules but can't export
    with terminal.working():
        config = config_from(args, terminal)
        backend = backend or config.backend
        found = verdicts(config.raw, backend, args.target)
    if args.json:
        terminal.json({"backend": backend, "rules": [dataclasses.asdict(each) for each in found]})
        return
    terminal.table(
        [
            {
                "kind": each.kind,
                "target": each.target if args.target else _brief(each.target),
                "rule": each.name,
                "from": each.package or each.location,
                "status": each.status,
                "why": each.reason,
            }
            for each in found
        ]
    )
    selected = sum(each.status == "selected" for each in found)
    terminal.print(f"\n{selected} of {len(found)} selected for {backend}.")


def _brief(targets: str) -> str:
    """One operator rule may list dozens of operators."""
    return first_few(targets.split(), 1) if len(targets) > 40 else targets
