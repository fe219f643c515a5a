"""Flags that take KEY=VALUE pairs. They import nothing slow, so that `run` starts quickly."""

from __future__ import annotations

import argparse
from typing import Any


def add_pairs(parser: argparse._ActionsContainer, flag: str, about: str) -> None:
    """Add a flag whose value is a list of keys and their parsed values."""
    parser.add_argument(
        flag, metavar="K=V", nargs="+", action="extend", type=_pair, default=[], help=about
    )


def add_task_options(parser: argparse.ArgumentParser) -> None:
    """Add the options of a command that runs a deployed task."""
    add_pairs(parser, "--task-options", "keywords for the task, as in threshold=0.3 or language=de")
    parser.add_argument("--threads", type=int, help="for the backend (default: its own choice)")


def _pair(text: str) -> tuple[str, Any]:
    from mmrewrite.config.documents import literal

    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key.strip(), literal(value)
