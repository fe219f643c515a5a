"""Find the subcommand, run it, and turn whatever goes wrong into a paragraph and a status."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import faulthandler
import gc
import importlib
import os
import pkgutil
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence

import mmrewrite
from mmrewrite.cli import commands
from mmrewrite.cli.terminal import Terminal
from mmrewrite.core.disk_space import explaining_full_disk
from mmrewrite.core.moved_names import explaining_moved_names
from mmrewrite.errors import ConfigError, RewriteError, did_you_mean, summarize

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default this process's own, and return its exit status."""
    args = parse_arguments(list(sys.argv[1:] if argv is None else argv))
    terminal = Terminal(verbose=args.verbose)
    try:
        with (
            _terminating_cleanly(),
            _collecting_seldom(),
            explaining_moved_names(),
            explaining_full_disk(),
        ):
            return args.run(args, terminal) or 0
    except KeyboardInterrupt:
        terminal.error("Interrupted.")
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except Exception as error:
        if args.traceback:
            traceback.print_exc()
        _tell(error, terminal, args.json)
        return BAD_INPUT if isinstance(error, ConfigError) else FAILED


def main_with_crash_dump(*argv: str) -> int:
    """`main` for a matrix cell's process, which leaves the Python stack on stderr if it crashes."""
    faulthandler.enable(os.dup(2))  # a copy, as commands hide what is written to 2 itself
    return main(argv)


def _tell(error: Exception, terminal: Terminal, as_json: bool) -> None:
    message = str(error)
    if not isinstance(error, RewriteError):
        message = f"{summarize(error).rstrip('.')}. Add --traceback to see where."
    terminal.error(message)
    if as_json:
        blame = {key: getattr(error, key) for key in ("culprits", "stage") if hasattr(error, key)}
        kind = {"error": type(error).__name__, "expected": isinstance(error, RewriteError)}
        terminal.json({"ok": False, **kind, "message": message, **blame})


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Parse a command line, or exit with a usage message. The result's `run` is the command."""
    parser = argparse.ArgumentParser(prog="mmrewrite", description=mmrewrite.__doc__)
    parser.add_argument("--version", action="version", version=f"mmrewrite {mmrewrite.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    names = [found.name.replace("_", "-") for found in pkgutil.iter_modules(commands.__path__)]
    chosen = argv[0] if argv and not argv[0].startswith("-") else None
    if chosen and chosen not in names:
        hint = did_you_mean(chosen, names) or f" Use one of {', '.join(names)}."
        parser.error(f"There is no command {chosen!r}.{hint}")
    for name in [chosen] if chosen else names:
        _add_command(subparsers, name)
    if not chosen:
        return parser.parse_args(argv or ["--help"])
    parser = subparsers.choices[chosen]
    args, unknown = parser.parse_known_intermixed_args(argv[1:])
    if unknown:
        options = [word.strip("[]") for word in parser.format_usage().split() if "--" in word]
        parser.error(f"{unknown[0]} is not understood.{did_you_mean(unknown[0], options)}")
    return args


def _add_command(subparsers: argparse._SubParsersAction, name: str) -> None:
    module = importlib.import_module(f"{commands.__name__}.{name.replace('-', '_')}")
    about = (module.__doc__ or name).strip()
    parser = subparsers.add_parser(
        name,
        help=about.splitlines()[0],
        description=about,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    module.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("-v", "--verbose", action="store_true", help="show the libraries' own logs")
    parser.add_argument("--traceback", action="store_true", help="show an error's traceback")
    parser.set_defaults(run=module.run)


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Put off full garbage collections, and skip those at exit.

    Each walks the million objects of torch and a model's library, for seconds in all.
    """
    before = young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 100 * old)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextlib.contextmanager
def _terminating_cleanly() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, so that unfinished files and child processes are cleaned up."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
