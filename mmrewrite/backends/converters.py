"""Run a converter in another process and a scratch folder, and say what it could not convert."""

from __future__ import annotations

import functools
import pkgutil
import subprocess
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmrewrite.core.processes import Process
from mmrewrite.core.quoting import quote
from mmrewrite.errors import ExportError

if TYPE_CHECKING:
    from mmrewrite.capture.locations import Line

_ERROR_FILE = "converter-error.txt"


class ConverterFailed(ExportError):
    """`said` is the converter's own account."""

    def __init__(self, message: str, said: str = ""):
        super().__init__(message)
        self.said = said


def run_converter(name: str, command: Sequence[str], scratch: Path) -> str:
    """Run a command in `scratch`, and return what it printed."""
    return _run(name, functools.partial(Process, command, stdin=subprocess.DEVNULL), scratch)


def call_converter(name: str, function: Callable[..., None], scratch: Path, *args: Any) -> None:
    """Run `function(*args)` as a converter. It is a module's own, and the arguments are JSON."""
    call = f"{__name__}:_convert", f"{function.__module__}:{function.__name__}", *args
    _run(name, functools.partial(Process.calling, *call), scratch)


def _convert(function: str, *args: object) -> int:
    try:
        pkgutil.resolve_name(function)(*args)
    except Exception as error:
        Path(_ERROR_FILE).write_text(str(error) or repr(error), "utf-8", "replace")
        return 1
    return 0


def _run(name: str, start: Callable[..., Process], scratch: Path) -> str:
    try:
        process = start(cwd=scratch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    except OSError as error:
        raise ConverterFailed(f"{name} can't be started ({error}). Install it again.") from error
    with process:
        assert process.stdout is not None
        printed = process.stdout.read().decode(errors="replace")
        if not process.wait():
            return printed
    if (scratch / _ERROR_FILE).exists():
        said = (scratch / _ERROR_FILE).read_text("utf-8")
        raise ConverterFailed(
            f"{name} refused the model: {quote(' '.join(said.split()), 900)}\n"
            "Replace the operator that it names by a rule, or choose another backend.",
            said,
        )
    raise crashed(name, process, printed)


def crashed(name: str, process: Process, printed: str) -> ConverterFailed:
    """Describe the end of a converter that gave no account of its own."""
    last = " ".join(" ".join(printed.strip().splitlines()[-3:]).split())[-400:]
    return ConverterFailed(
        f"{name} crashed ({process.cause_of_exit()}). Its last words were: "
        f"{quote(last) or 'none'}\n"
        "A rule can replace the operator that it names, or another version of it may do better.",
        printed,
    )


def refusal(heading: str, found: Iterable[tuple[str, Line | None]], backend: str) -> ExportError:
    """List all that a backend lacks at once, each with the model's lines that use it."""
    from mmrewrite.capture.locations import with_lines

    return ExportError(
        f"{heading}{with_lines(found)}\n"
        f'A rule with backend="{backend}" can replace each with what the backend has.'
    )
