"""Stage 5: put files that are right into the work directory, and wrong ones into a repro bundle."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mmrewrite.capture.signature import to_file
from mmrewrite.checking.results import FAILED, PASSED
from mmrewrite.core.progress import report_progress
from mmrewrite.deploy import workdir
from mmrewrite.deploy.records import Request, VerifiedFunction
from mmrewrite.deploy.report import REPORT_FILES, Report
from mmrewrite.deploy.reporting import announce_gaps
from mmrewrite.deploy.repro_bundle import keep_repro_bundle
from mmrewrite.deploy.state import initial_state_file
from mmrewrite.onnx.portability import non_standard
from mmrewrite.runtime.manifest import MANIFEST, RECIPE, Manifest, Part, sha256_of, write_manifest


@dataclass(frozen=True)
class ExportResult:
    """`files` are all that was written into `work_dir`, the backend's main file first."""

    work_dir: Path
    files: list[Path]
    report: Report


def make_loadable(verdicts: Sequence[VerifiedFunction], report: Report) -> Path:
    """Give the staged files a manifest, so that they can be tried together. Return their folder."""
    staging = verdicts[0].built.folder
    write_manifest(staging, _manifest(verdicts, report, report.status, hashed=False))
    return staging


def publish(
    verdicts: Sequence[VerifiedFunction],
    report: Report,
    work_dir: Path,
    was_checked: bool,
    further: Sequence[str] = (),
) -> ExportResult:
    """Replace the deployment in `work_dir`, or raise the first verdict's `MismatchError`.

    `further` names staged files that belong to no function.
    """
    staging = verdicts[0].built.folder
    for verdict in verdicts:
        if verdict.error:
            manifest = _manifest([verdict], report, FAILED)
            keep_repro_bundle(verdict.error, staging, manifest, verdict.failing_input, report)
            raise verdict.error
    for text in filter(None, (verdict.narrowing for verdict in verdicts)):
        warnings.warn(text, stacklevel=6)
    for captured in (verdict.built.captured for verdict in verdicts):
        if captured and captured.warning:
            name = captured.function.name
            warnings.warn(f"{name} has opset {captured.opset}. {captured.warning}", stacklevel=6)
    _warn_of_raw_outputs(verdicts[0].built.function.request, report)
    if was_checked:
        announce_gaps(report, verdicts[0].built.function.request.config, stacklevel=7)
    report_progress("Writing the work directory")
    manifest = _manifest(verdicts, report, report.status, further)
    write_manifest(staging, manifest)
    report.write(staging)
    workdir.publish(staging, manifest.files, work_dir)
    return ExportResult(work_dir, [work_dir / name for name in manifest.files], report)


def _warn_of_raw_outputs(request: Request, report: Report) -> None:
    """A task's config promises its results, and only a rule that changes results can add them."""
    config = request.config
    if config.task and not (config.raw_outputs or request.is_piece or _changers(report)):
        warnings.warn(
            f"No rule gives the outputs of the task {config.task} for {report.model}, so the file "
            "has just what its `forward` returns. If that is not the task's result, write a rule "
            "for `forward` with changes_results=True. If it is, remove codebase_config.task.",
            stacklevel=7,
        )


def _changers(report: Report) -> list[str]:
    return [name for name, rule in report.rules.items() if rule.calls and rule.rule.changes_results]


def _manifest(
    verdicts: Sequence[VerifiedFunction],
    report: Report,
    status: str,
    further: Sequence[str] = (),
    hashed: bool = True,
) -> Manifest:
    staging, parts = verdicts[0].built.folder, [_part(verdict) for verdict in verdicts]
    files = list(dict.fromkeys(name for part in parts for name in part.files))
    files += further
    digests = {name: sha256_of(staging / name) for name in files if hashed}
    changers = _changers(report)
    files += [RECIPE] if (staging / RECIPE).is_file() else []
    files += [*REPORT_FILES, MANIFEST]
    return Manifest(
        report.backend,
        report.precision,
        parts,
        files,
        status,
        changers,
        digests,
        runtime=report.runtime,
        runtime_version=report.runtime_version,
    )


def _part(verdict: VerifiedFunction) -> Part:
    function, captured = verdict.built.function, verdict.built.captured
    model = captured.capture.onnx if captured and captured.opset else None
    probed = [probe.sizes for probe in verdict.result.probes if probe.status == PASSED]
    return Part(
        function.name,
        verdict.built.artifact,
        verdict.signature,
        [_outline(tensor) for tensor in function.tensors],
        [sizes for index, sizes in enumerate(probed) if sizes and sizes not in probed[:index]],
        function.request.tolerance,
        function.request.is_piece,
        initial_state_file(function),
        function.request.variant,
        captured.opset if captured else None,
        sorted({name for name, _ in non_standard(model)}) if model else [],
    )


def _outline(tensor: torch.Tensor) -> dict[str, Any]:
    """Enough to make a like input later, without storing the user's data."""
    values = (
        to_file(tensor).double().nan_to_num(0, 0, 0).flatten() if tensor.numel() else torch.zeros(1)
    )
    return {"shape": list(tensor.shape), "min": float(values.min()), "max": float(values.max())}
