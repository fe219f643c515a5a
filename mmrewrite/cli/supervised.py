"""The entry point of a matrix cell's process."""

from __future__ import annotations

import faulthandler
import os

from mmrewrite.cli.main import main


def run(*argv: str) -> int:
    """Run a command, and leave the Python stack on stderr if it crashes."""
    faulthandler.enable(os.dup(2))  # a copy, as commands hide what is written to 2 itself
    return main(argv)
