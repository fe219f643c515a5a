"""Results go to stdout; progress, notes and errors to stderr. Users' text is never markup."""

from __future__ import annotations

import contextlib
import datetime
import io
import json
import os
import re
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

import mmrewrite
from mmrewrite.core.progress import listening

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PACKAGE = str(Path(mmrewrite.__file__).parent)


class Terminal:
    """All that a command prints. Unless `verbose`, the libraries' own logs are hidden."""

    def __init__(self, verbose: bool = False):
        self._verbose = verbose
        self._out, self._err = _console(sys.stdout), _console(sys.stderr)
        self._noted: set[str] = set()

    def print(self, text: str = "", style: str = "") -> None:
        """Print a line of the result, in a `rich` style."""
        self._out.print(_plain(text, style), soft_wrap=True)

    def stream(self, pieces: Iterable[str]) -> None:
        """Print each piece of a line of the result as soon as it is there."""
        for piece in pieces:
            print(_plain(piece).plain, end="", file=self._out.file, flush=True)
        self.print()

    def json(self, data: object) -> None:
        """Print the result as JSON."""
        print(json.dumps(data, indent=2, default=str), file=self._out.file, flush=True)

    def json_list(self, items: Iterable[object]) -> None:
        """Print a JSON list, each item on one line as soon as it is there. Arrays become lists."""
        count = 0
        for count, item in enumerate(items, 1):
            line = json.dumps(item, default=lambda array: array.tolist())
            print("[" if count == 1 else ",", line, sep="\n", end="", file=self._out.file)
            self._out.file.flush()
        print("\n]" if count else "[]", file=self._out.file, flush=True)

    def table(self, rows: Sequence[Mapping[str, object]]) -> None:
        """Print rows under the keys of the first."""
        table = Table(box=None, pad_edge=False)
        for heading in rows[0] if rows else ():
            table.add_column(_plain(heading), overflow="fold")
        for row in rows:
            table.add_row(*(_plain(row.get(heading, "")) for heading in rows[0]))
        with self._out.capture() as drawn:
            self._out.print(table)
        for line in drawn.get().splitlines():
            print(line.rstrip(), file=self._out.file)

    def notes(self, texts: Iterable[str]) -> None:
        """Print each text to stderr, unless it was printed before."""
        for text in texts:
            if text not in self._noted:
                self._noted.add(text)
                self._err.print(Text.assemble(("note: ", "yellow"), _plain(text)), soft_wrap=True)

    def error(self, text: str) -> None:
        """Print an error to stderr."""
        self._err.print(Text.assemble(("error: ", "bold red"), _plain(text)), soft_wrap=True)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Show progress, and hide the libraries' logs. What user code prints goes to stderr."""
        with contextlib.ExitStack() as stack:
            if not self._verbose:
                stack.callback(setattr, self, "_err", self._err)
                self._err = _console(stack.enter_context(_native_output_hidden()))
                stack.enter_context(warnings.catch_warnings())
                warnings.showwarning = self._show_own_warning
            stack.enter_context(contextlib.redirect_stdout(self._err.file))
            steps = stack.enter_context(contextlib.closing(_Steps(self._err)))
            stack.enter_context(listening(steps.report))
            yield

    def _show_own_warning(
        self, message: Warning | str, category: type, filename: str, *_: object, **__: object
    ) -> None:
        if category is UserWarning and filename.startswith(_PACKAGE):
            self.notes([str(message)])


class _Steps:
    """A line for each step, with a spinner or a bar for the current one on a terminal."""

    def __init__(self, console: Console):
        self._console = console
        self._spinner = Spinner("dots")
        self._live = Live(self._spinner, console=console, transient=True, redirect_stderr=False)
        self._label = ""
        self._start = self._step_start = time.monotonic()

    def report(self, label: str, done: int | None, total: int | None) -> None:
        if label != self._label:
            self._label, self._step_start = label, time.monotonic()
            clock = f"{time.monotonic() - self._start:5.1f} s  "
            self._console.print(Text.assemble((clock, "dim"), _plain(label)), soft_wrap=True)
        self._spinner.text = " of ".join(str(n) for n in (done, total) if n is not None)
        if self._console.is_terminal:
            self._live.update(self._bar(done, total) if done and total else self._spinner)
            self._live.start()

    def _bar(self, done: int, total: int) -> Table:
        left = round((time.monotonic() - self._step_start) * max(total - done, 0) / done)
        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(total, done, width=30)
        row.add_row(self._spinner, bar, f"{datetime.timedelta(seconds=left)} left")
        return row

    def close(self) -> None:
        self._live.stop()


def one_line(text: object, limit: int | None = 160) -> str:
    """Return a name or a text with its line breaks spelled out, cut in the middle if long."""
    line = str(text).replace("\n", "\\n")
    is_long = limit is not None and len(line) > limit
    return f"{line[: limit // 2]}...{line[-limit // 2 :]}" if limit and is_long else line


def _plain(text: object, style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda match: repr(match[0])[1:-1], str(text)), style)


def _console(file: IO[str]) -> Console:
    if isinstance(file, io.TextIOWrapper):  # a pipe's code page may lack a character of a name
        file.reconfigure(errors="backslashreplace")
    return Console(file=file, highlight=False, width=None if file.isatty() else 400)


@contextlib.contextmanager
def _native_output_hidden() -> Iterator[IO[str]]:
    """Point both file descriptors at nothing, and yield a stream that still reaches stderr."""
    with contextlib.ExitStack() as stack:
        visible: IO[str] = sys.stderr
        if visible is sys.__stderr__:
            visible = stack.enter_context(open(os.dup(2), "w", 1, errors="backslashreplace"))
        nothing = stack.enter_context(open(os.devnull, "w"))
        for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            stack.callback(stream.flush)
            os.dup2(nothing.fileno(), descriptor)
        yield visible
