"""Run the cells that aren't finished, on local processes or on a Dask cluster."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Generator, Sequence
from concurrent import futures
from pathlib import Path

from mmrewrite.core.progress import report_progress
from mmrewrite.errors import ConfigError, summarize
from mmrewrite.matrix.cells import Cell
from mmrewrite.matrix.process import result_of, run_cell
from mmrewrite.matrix.results import FAILURES, FILE_NAME, Result, read_results, write_results


def run_matrix(
    cells: Sequence[Cell],
    folder: Path,
    jobs: int = 1,
    scheduler: str | None = None,
    rerun: str | None = None,
) -> list[Result]:
    """Return each cell's result, running those that `folder` has no current result for.

    Results are saved after every cell, so that a run that is stopped goes on where it was.
    """
    if jobs < 1:
        raise ConfigError(f"--jobs must be at least 1, not {jobs}.")
    folder.mkdir(parents=True, exist_ok=True)
    done = _finished(cells, folder, rerun)
    pending = [cell for cell in cells if cell not in done]
    report_progress(f"Running {len(pending)} of {len(cells)} cells")
    outcomes = _on_cluster(pending, scheduler) if scheduler else _locally(pending, jobs)
    with contextlib.closing(outcomes):
        for cell, result in outcomes:
            done[cell] = result
            write_results(list(done.values()), folder)
            report_progress(f"{result.name}: {result.status}", len(done), len(cells))
    return [done[cell] for cell in cells]


def _finished(cells: Sequence[Cell], folder: Path, rerun: str | None) -> dict[Cell, Result]:
    resumes = rerun != "all" and (folder / FILE_NAME).exists()
    earlier = read_results(folder) if resumes else {}
    done = {}
    for cell in cells:
        skipped = result_of(cell, status="skipped", message=cell.skip, fingerprint="", folder="")
        kept = earlier.get(skipped.name)
        if cell.skip:
            done[cell] = skipped
        elif kept and kept.fingerprint == cell.fingerprint and cell.work_dir.is_dir():
            done |= {} if rerun and kept.status in FAILURES else {cell: kept}
    return done


def _locally(cells: Sequence[Cell], jobs: int) -> Generator[tuple[Cell, Result], None, None]:
    threads = max(1, (os.cpu_count() or 1) // jobs) if jobs > 1 else None
    pool, stop = futures.ThreadPoolExecutor(jobs), threading.Event()
    try:
        started = {pool.submit(run_cell, cell, threads, stop): cell for cell in cells}
        for future in futures.as_completed(started):
            yield started[future], future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        stop.set()
        pool.shutdown()


def _on_cluster(cells: Sequence[Cell], address: str) -> Generator[tuple[Cell, Result], None, None]:
    """Dask gives the cell of a worker that dies to another, and gives up after a few deaths."""
    try:
        import distributed
    except ImportError as error:
        raise ConfigError('--scheduler needs Dask: pip install "dask[distributed]"') from error
    try:
        client = distributed.Client(address, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"No Dask scheduler answers at {address} ({summarize(error)})."
        ) from error
    with client:
        started = {client.submit(run_cell, cell, pure=False): cell for cell in cells}
        for future in distributed.as_completed(started, loop=client.loop):
            cell = started[future]
            try:
                result = future.result()
            except Exception as error:
                message = f"The cluster could not run it: {summarize(error)}"
                result = result_of(cell, status="crashed", message=message, fingerprint="")
            yield cell, result
