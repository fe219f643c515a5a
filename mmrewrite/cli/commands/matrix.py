"""Export models by backends by precisions, each in a process of its own.

Cells that an earlier run finished are kept. Exits with 1 if a cell fails or, given --baseline,
only if one does worse than it did there.
"""

from __future__ import annotations

import argparse
from collections import Counter
from pathlib import Path

from mmrewrite.cli.terminal import Terminal
from mmrewrite.matrix.cells import read_matrix
from mmrewrite.matrix.results import FAILURES, read_results, regressions
from mmrewrite.matrix.running import run_matrix
from mmrewrite.matrix.writers import grid, write_reports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="models, backends and precisions, as a config")
    parser.add_argument("--work-dir", metavar="DIR", type=Path, help="by default out/FILE's name")
    parser.add_argument("--jobs", metavar="N", type=int, default=1, help="local processes at once")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    parser.add_argument("--timeout", metavar="SECONDS", type=float, help="for each cell")
    parser.add_argument(
        "--baseline", metavar="PATH", type=Path, help="an earlier run's folder or results.json"
    )
    parser.add_argument("--rerun", choices=("failed", "all"), help="don't keep these cells")
    parser.add_argument("--trust-code", action="store_true", help="run hub models' own code")


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    folder = (args.work_dir or Path("out", Path(args.file).stem)).absolute()
    with terminal.working():
        cells = read_matrix(Path(args.file), folder, args.timeout, args.trust_code)
        baseline = read_results(args.baseline) if args.baseline else {}
        results = run_matrix(cells, folder, args.jobs, args.scheduler, args.rerun)
        worse = regressions(results, baseline)
        document = write_reports(results, worse, folder)
    if args.json:
        terminal.json(document)
    else:
        terminal.table(grid(results))
        terminal.print()
        for result in results:
            if result.status in FAILURES:
                terminal.print(f"{result.name}: " + result.message.partition("\n")[0])
        for name, before in worse.items():
            terminal.print(f"Regression: {name} was {before}.", "bold red")
        counts = Counter(result.status for result in results)
        terminal.print(", ".join(f"{count} {status}" for status, count in counts.items()))
        terminal.print(f"Report: {folder / 'matrix.html'}")
    return int(bool(worse) if args.baseline else any(r.status in FAILURES for r in results))
