"""Show versions, usable backends, plugins, and rules that no longer fit their targets.

Exits with 1 if a backend, a plugin or a rule is broken.
"""

from __future__ import annotations

import argparse

from mmrewrite.cli.options import add_config_options, config_from
from mmrewrite.cli.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_options(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    with terminal.working():
        from mmrewrite.inspection.health import examine

        health = examine(config_from(args, terminal).raw)
    if args.json:
        terminal.json(health)
    else:
        _show(health, terminal)
    return 0 if health["ok"] else 1


def _show(health: dict, terminal: Terminal) -> None:
    versions = health["versions"].items()
    backends = health["backends"].items()
    for rows in (
        [{"library": name, "version": version or "not installed"} for name, version in versions],
        [
            {"backend": n, **each, "precisions": " ".join(each["precisions"])}
            for n, each in backends
        ],
        [{"plugin": name, **each} for name, each in health["plugins"].items()],
        health["rule_problems"],
    ):
        if rows:
            terminal.table(rows)
            terminal.print()
    terminal.print(
        f"{len(health['rule_problems'])} of {health['rules_examined']} rules no longer fit their "
        "targets."
    )
