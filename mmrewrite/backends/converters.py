"""Run a converter in another process and a scratch folder, and say what it could not convert."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmrewrite.errors import ExportError

if TYPE_CHECKING:
    from mmrewrite.capture.locations import Line

_ERROR_FILE = "converter-error.txt"
_BOOTSTRAP = f"""
import importlib, json, pathlib, sys
sys.path[:], module, function, args = json.load(sys.stdin)
try:
    getattr(importlib.import_module(module), function)(*args)
except Exception as error:
    pathlib.Path({_ERROR_FILE!r}).write_text(str(error) or repr(error), "utf-8", "replace")
    sys.exit(1)
"""


class ConverterFailed(ExportError):
    """`said` is the converter's own account."""

    def __init__(self, message: str, said: str = ""):
        super().__init__(message)
        self.said = said


def run_converter(name: str, command: Sequence[str], scratch: Path, stdin: str = "") -> str:
    """Run a command in `scratch`, and return what it printed."""
    try:
        done = subprocess.run(
            command,
            cwd=scratch,
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise ConverterFailed(f"{name} can't be started ({error}). Install it again.") from error
    if not done.returncode:
        return done.stdout
    if (scratch / _ERROR_FILE).exists():
        said = (scratch / _ERROR_FILE).read_text("utf-8")
        raise ConverterFailed(f"{name} refused the model: {' '.join(said.split()):.900}", said)
    code = done.returncode
    how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    last = " ".join(" ".join(done.stdout.strip().splitlines()[-3:]).split())[-400:]
    raise ConverterFailed(
        f"{name} crashed ({how}). Its last words were: {last or 'none'}\n"
        "A rule can replace the operator that it names, or another version of it may do better.",
        done.stdout,
    )


def call_converter(name: str, function: Callable[..., None], scratch: Path, *args: Any) -> None:
    """Run `function(*args)` as a converter. It is a module's own, and the arguments are JSON."""
    call = [list(map(os.path.abspath, sys.path)), function.__module__, function.__name__, args]
    run_converter(name, [sys.executable, "-c", _BOOTSTRAP], scratch, json.dumps(call))


def refusal(heading: str, found: Iterable[tuple[str, Line | None]], backend: str) -> ExportError:
    """List all that a backend lacks at once, each with the model's lines that use it."""
    places: dict[str, dict[str, None]] = {}
    for what, line in found:
        places.setdefault(what, {}).update({str(line): None} if line else {})
    lines = [heading]
    for what, where in places.items():
        lines += [f"  {what}", *(f"    at {place}" for place in list(where)[:3])]
    lines.append(f'A rule with backend="{backend}" can replace each with what the backend has.')
    return ExportError("\n".join(lines))
