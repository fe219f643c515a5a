"""The few lines, or the JSON, with which `deploy` and `check` end."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from mmrewrite.cli.terminal import Terminal, first_few

if TYPE_CHECKING:
    from mmrewrite.deploy.report import Report
    from mmrewrite.deploy.stages.publish import ExportResult
    from mmrewrite.runtime.signature import TensorSpec

_MOST_NOTES = 4
_RECORDS = ("manifest.json", "report.json", "report.html")


def show_export(result: ExportResult, folder: Path, terminal: Terminal, as_json: bool) -> None:
    """Print what was exported. `folder` is the work directory as the user wrote it."""
    report = result.report
    names = {str(file.relative_to(result.work_dir)): file for file in result.files}
    sizes = {name: file.stat().st_size for name, file in names.items() if name not in _RECORDS}
    terminal.notes([*report.notes, *_notes(report)])
    if as_json:
        terminal.json({**_as_json(report), "work_dir": str(result.work_dir), "files": sizes})
        return
    terminal.print(f"Exported {report.model} to {report.backend} in {report.precision}.", "bold")
    files = first_few([f"{folder / name} ({decimal(size)})" for name, size in sizes.items()])
    _print({"files": files, **_lines(report), "report": str(folder / "report.html")}, terminal)


def show_check(report: Report, target: Path, terminal: Terminal, as_json: bool) -> None:
    """Print the outcome of checking `target`."""
    terminal.notes(_notes(report))
    if as_json:
        terminal.json({**_as_json(report), "parts": report.to_dict()["parts"]})
        return
    terminal.print(f"Checked {target} against {report.model}.", "bold")
    _print(_lines(report), terminal)


def _notes(report: Report) -> list[str]:
    """The check's first few notes. The report has them all."""
    return [note for part in report.parts for note in part.check.notes][:_MOST_NOTES]


def _as_json(report: Report) -> dict[str, Any]:
    probes, worst = _figures(report)
    return {
        "ok": True,
        "model": report.model,
        "backend": report.backend,
        "precision": report.precision,
        "check": {
            "status": report.status,
            "summary": " ".join([_verdict(report), *report.not_run]),
            "probes": probes,
            "max_error": worst if probes and math.isfinite(worst) else None,
            "not_run": report.not_run,
        },
        "rules_fired": _fired(report),
    }


def _lines(report: Report) -> dict[str, str]:
    first, last = report.parts[0].signature, report.parts[-1].signature
    latency = report.check.latency_ms if len(report.parts) == 1 else {}
    sides = {"deployed": report.backend, "pytorch": "PyTorch"}
    return {
        "inputs": first_few([_tensor(spec) for spec in first.inputs]),
        "outputs": first_few([_tensor(spec) for spec in last.outputs]),
        "ranges": first_few(first.ranges()),
        "rules": first_few(list(_fired(report))),
        "check": _verdict(report),
        "latency": ", ".join(f"{sides[s]} {latency[s]:.3g} ms" for s in sides if s in latency),
    }


def _figures(report: Report) -> tuple[int, float]:
    checks = [part.check for part in report.parts]
    probes = sum(bool(probe.errors) for check in checks for probe in check.probes)
    return probes, max(check.max_error for check in checks)


def _verdict(report: Report) -> str:
    probes, worst = _figures(report)
    status = "not run in full" if probes and report.not_run else report.status
    return f"{status}: {probes} probes, largest error {worst:.1e} of scale" if probes else status


def _fired(report: Report) -> dict[str, int]:
    return {name: rule.calls for name, rule in report.rules.items() if rule.status == "fired"}


def _tensor(spec: TensorSpec) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in spec.shape)
    return f"{spec.name}: {str(spec.dtype).removeprefix('torch.')}[{sizes}]"


def _print(lines: dict[str, str], terminal: Terminal) -> None:
    for label, text in lines.items():
        if text:
            terminal.print(f"  {label:8} {text}")
