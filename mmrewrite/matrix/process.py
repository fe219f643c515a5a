"""Run one cell in a process of its own, under a time limit."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any

import psutil

from mmrewrite.core.disk_space import DiskFullError
from mmrewrite.matrix.cells import Cell
from mmrewrite.matrix.results import Result

LOG_NAME = "log.txt"


def run_cell(cell: Cell, threads: int | None = None, stop: threading.Event | None = None) -> Result:
    cell.work_dir.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-P", "-m", "mmrewrite.cli.supervised", *_deploy(cell), "--json"]
    limit = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    start = time.monotonic()
    with (
        tempfile.TemporaryFile() as answer,
        open(cell.work_dir / LOG_NAME, "wb") as log,
        subprocess.Popen(
            command,
            cwd=cell.cwd,
            env={**limit, **os.environ},
            stdin=subprocess.PIPE,
            stdout=answer,
            stderr=log,
            start_new_session=True,  # Ctrl-C is for the matrix to handle
        ) as process,
    ):
        status = _wait(process, start + cell.timeout, stop or threading.Event())
        answer.seek(0)
        outcome = _outcome(status, answer.read(), cell.timeout)
    return result_of(cell, seconds=round(time.monotonic() - start, 1), **outcome)


def result_of(cell: Cell, **outcome: Any) -> Result:
    defaults = {
        "command": f"cd {shlex.quote(str(cell.cwd))} && mmrewrite {shlex.join(_deploy(cell))}",
        "folder": "/".join(cell.work_dir.parts[-2:]),
        "fingerprint": cell.fingerprint,
    }
    return Result(cell.model, cell.backend, cell.precision, **{**defaults, **outcome})


def _deploy(cell: Cell) -> list[str]:
    return ["deploy", *cell.arguments, f"--work-dir={cell.work_dir}"]


def _wait(process: subprocess.Popen, deadline: float, stop: threading.Event) -> int | None:
    """Return the exit status, or None if the process had to be killed."""
    while process.poll() is None:
        if stop.wait(0.05) or time.monotonic() > deadline:
            kill_tree(process.pid)
            return None
    return process.returncode


def _outcome(status: int | None, printed: bytes, timeout: float) -> dict[str, Any]:
    if status is None:
        return {"status": "timeout", "message": f"It was stopped after {timeout:g} s."}
    try:
        answer = json.loads(printed)
    except ValueError:
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return {"status": "crashed", "message": f"The process died ({how}). See {LOG_NAME}."}
    if not answer["ok"]:
        return {
            "status": "refused" if answer["expected"] else "crashed",
            "message": answer["message"],
            # The next run tries again, as the outcome says nothing about the model.
            **({"fingerprint": ""} if answer.get("error") == DiskFullError.__name__ else {}),
        }
    check = answer["check"]
    return {
        "status": "passed" if check["status"] == "passed" else "unchecked",
        "message": check["summary"],
        "max_error": check["max_error"],
        "size": sum(answer["files"].values()),
    }


def kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
