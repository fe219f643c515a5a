"""The few lines, or the JSON, with which `deploy` and `check` end."""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from mmrewrite.cli.terminal import Terminal
from mmrewrite.errors import first_few

if TYPE_CHECKING:
    from mmrewrite.deploy.report import PartReport, Report
    from mmrewrite.deploy.stages.publish import ExportResult
    from mmrewrite.runtime.signature import TensorSpec

_MOST_NOTES = 4
_RECORDS = ("manifest.json", "report.json", "report.html")


def show_export(
    result: ExportResult,
    folder: Path,
    terminal: Terminal,
    as_json: bool,
    task: str | None = None,
    fitting: Sequence[str] = (),
) -> None:
    """Print what was exported. `folder` is the work directory as the user wrote it.

    `task` is the one that was deployed, and `fitting` are those that the model fits.
    """
    report = result.report
    names = {str(file.relative_to(result.work_dir)): file for file in result.files}
    sizes = {name: file.stat().st_size for name, file in names.items() if name not in _RECORDS}
    terminal.notes([*report.notes, *_notes(report)])
    if as_json:
        written = {"work_dir": str(result.work_dir), "files": sizes}
        terminal.json({**_as_json(report), **written, "task": task, "fitting_tasks": list(fitting)})
        return
    terminal.print(f"Exported {report.model} to {report.backend} in {report.precision}.", "bold")
    files = first_few([f"{folder / name} ({decimal(size)})" for name, size in sizes.items()])
    lines = _lines(report, report.parts[:1] if task else report.parts)
    if whole := next((each for each in report.sections if each.title == "Pipeline"), None):
        parts = [f"{row['part']} ({row['variants']})" for row in whole.rows[:-1]]
        shown = {key: lines[key] for key in ("rules", "onnx", "runtime", "check")}
        lines = {"variants": ", ".join(parts), **shown, "scenario": whole.text[0]}
    elif task:
        answers = [section.panels[-1].lines for section in report.sections if section.panels]
        lines["answer"] = first_few([line for each in answers for line in each[:1]])
        lines["task"] = f"{task}; try: mmrewrite run {shlex.quote(str(folder))} INPUT"
    elif fitting:
        lines["task"] = f"none; add --task {fitting[0]} to export the steps around the network too"
    _print({"files": files, **lines, "report": str(folder / "report.html")}, terminal)


def show_check(report: Report, target: Path, terminal: Terminal, as_json: bool) -> None:
    """Print the outcome of checking `target`."""
    terminal.notes(_notes(report))
    if as_json:
        terminal.json({**_as_json(report), "parts": report.to_dict()["parts"]})
        return
    terminal.print(f"Checked {target} against {report.model}.", "bold")
    _print(_lines(report, report.parts), terminal)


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
        "runtime": report.runtime,
        "runtime_version": report.runtime_version,
        "non_standard_operators": _non_standard(report),
        "check": {
            "status": report.status,
            "summary": " ".join([_verdict(report), *report.not_run]),
            "probes": probes,
            "max_error": worst if probes and math.isfinite(worst) else None,
            "not_run": report.not_run,
        },
        "rules_fired": _fired(report),
    }


def _lines(report: Report, model: Sequence[PartReport]) -> dict[str, str]:
    """`model` are the parts that compute the model, without the steps around it."""
    first, last = model[0].signature, model[-1].signature
    latency = model[0].check.latency_ms if len(model) == 1 else {}
    sides = {"deployed": report.backend, "pytorch": "PyTorch"}
    kept = f", using only the kernels of {report.runtime_version}" if report.runtime_version else ""
    return {
        "inputs": first_few([_tensor(spec) for spec in first.inputs]),
        "outputs": first_few([_tensor(spec) for spec in last.outputs]),
        "ranges": first_few(first.ranges()),
        "rules": first_few(list(_fired(report))),
        "onnx": _onnx(report),
        "runtime": f"{report.runtime}{kept}" if report.runtime else "",
        "check": _verdict(report),
        "latency": ", ".join(f"{sides[s]} {latency[s]:.3g} ms" for s in sides if s in latency),
    }


def _non_standard(report: Report) -> list[str]:
    return sorted({name for part in report.parts if part.opset for name in part.custom_operators})


def _onnx(report: Report) -> str:
    """Say what another runtime needs in order to open the ONNX files, if any were written."""
    if not (opset := max(part.opset or 0 for part in report.parts)):
        return ""
    if not (names := _non_standard(report)):
        return f"opset {opset}, standard operators only"
    hint = " (see --portable)" if report.backend == "onnxruntime" else ""
    return f"opset {opset}, with the non-standard {', '.join(names)}{hint}"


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
