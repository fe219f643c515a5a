"""Run one cell in a process of its own, under a time limit."""

from __future__ import annotations

import json
import os
import shlex
import tempfile
import threading
import time
from typing import Any

from mmrewrite.core.disk_space import DiskFullError
from mmrewrite.core.processes import Process
from mmrewrite.matrix.cells import Cell
from mmrewrite.matrix.results import Result

LOG_NAME = "log.txt"


def run_cell(cell: Cell, threads: int | None = None, stop: threading.Event | None = None) -> Result:
    """Run the cell's command until it ends, its time is up or `stop` is set."""
    cell.work_dir.mkdir(parents=True, exist_ok=True)
    limit = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    start, stop = time.monotonic(), stop or threading.Event()
    with (
        tempfile.TemporaryFile() as answer,
        open(cell.work_dir / LOG_NAME, "wb") as log,
        Process.calling(
            "mmrewrite.cli.main:main_with_crash_dump",
            *_deploy(cell),
            "--json",
            our_path=False,  # so that it finds the modules that the printed command would
            cwd=cell.cwd,
            env={**limit, **os.environ},
            stdout=answer,
            stderr=log,
            start_new_session=True,  # Ctrl-C is for the matrix to handle
        ) as process,
    ):
        while process.poll() is None:
            if stop.wait(0.05) or time.monotonic() > start + cell.timeout:
                message = f"It was stopped after {cell.timeout:g} s."
                outcome = {"status": "timeout", "message": message}
                break
        else:
            answer.seek(0)
            outcome = _outcome(process, answer.read())
    return result_of(cell, seconds=round(time.monotonic() - start, 1), **outcome)


def result_of(cell: Cell, **outcome: Any) -> Result:
    """Return the cell's `Result`, with the fields in `outcome`."""
    defaults = {
        "command": f"cd {shlex.quote(str(cell.cwd))} && mmrewrite {shlex.join(_deploy(cell))}",
        "folder": "/".join(cell.work_dir.parts[-2:]),
        "fingerprint": cell.fingerprint,
    }
    return Result(cell.model, cell.backend, cell.precision, **{**defaults, **outcome})


def _deploy(cell: Cell) -> list[str]:
    return ["deploy", *cell.arguments, f"--work-dir={cell.work_dir}"]


def _outcome(process: Process, printed: bytes) -> dict[str, Any]:
    try:
        answer = json.loads(printed)
    except ValueError:
        how = process.cause_of_exit()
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
