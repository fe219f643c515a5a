"""A deployment in the making: each part is captured, built and checked in a staging folder."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mmrewrite.backends.base import Artifact
from mmrewrite.backends.onnx_files import leave_weights_on_disk
from mmrewrite.capture.binding import bind_check_inputs
from mmrewrite.capture.captured import Captured
from mmrewrite.capture.inputs import Inputs
from mmrewrite.capture.signature import to_file
from mmrewrite.checking.results import FAILED, PASSED
from mmrewrite.checking.runtime_process import Runtime
from mmrewrite.config import DeployConfig
from mmrewrite.core.progress import report_progress
from mmrewrite.core.report import RuleReport
from mmrewrite.deploy.job import Job
from mmrewrite.deploy.report import REPORT_FILES, PartReport, Report
from mmrewrite.deploy.repro_bundle import keep_evidence
from mmrewrite.deploy.verification import Verification
from mmrewrite.errors import MismatchError
from mmrewrite.runtime.manifest import MANIFEST, RECIPE, Manifest, Part, sha256_of, write_manifest


@dataclass
class Assembly:
    """`tolerance` is what a reduced precision allows. With `check` off, nothing is run."""

    staging: Path
    runtime: Runtime
    report: Report
    check: bool = True
    tolerance: float | None = None
    parts: list[Part] = field(default_factory=list)
    narrowings: list[str] = field(default_factory=list)  # a warning for each narrowed file

    def add(
        self,
        model: nn.Module,
        example: Inputs,
        config: DeployConfig,
        dynamic_axes: Any = None,
        check_inputs: Sequence[Any] = (),
    ) -> Part:
        """Export `model` as the file `config.build.stem`. Raises unless the file is right."""
        stem, backend, report = config.build.stem, self.runtime.backend, self.report
        suffix = f" {stem}" if config.partition else ""
        report_progress("Running the model on the example")
        job = Job(model, example, config)
        job.declare_axes(dynamic_axes)
        backend.validate(config.build, list(job.signature.axes))
        inputs = bind_check_inputs(job.signature, check_inputs, backend.integer_bits)
        with job.capturing() as captured:
            if captured.lowering.exporter == "dynamo":  # otherwise the backend chooses the form
                with report.stage(f"capture{suffix}"):
                    _ = captured.program
                with report.stage(f"conversion{suffix}"):
                    captured.onnx()
            with report.stage(f"build{suffix}"):
                artifact = self._build(job, captured)
        self._record_rules(captured.lowering.activation.plan.report)
        report.notes += artifact.notes
        verification = Verification(
            job,
            self.runtime,
            self.staging,
            artifact,
            captured.signature,
            captured,
            self.tolerance,
            inputs,
        )
        report.parts.append(entry := PartReport(stem, captured.signature, verification.result))
        entry.count_operators(captured.made("onnx"), captured.made("program"))
        entry.check.not_run += [f"{step}: {reason}" for step, reason in artifact.not_run.items()]
        with report.stage(f"check{suffix}") as stage:
            if self.check:
                self._verify(verification)
            else:
                entry.check.not_run.append("The check was switched off.")
            stage.status = entry.check.status
        if report.precision == "int8":  # PyTorch only simulates it, and would flatter the file
            entry.check.latency_ms.pop("pytorch", None)
        entry.signature = verification.signature
        self.narrowings += filter(None, [verification.narrowing])
        self.parts.append(self._part(verification))
        return self.parts[-1]

    def finish(self) -> list[str]:
        """Write the manifest and the reports, and list all the files."""
        manifest = self._manifest(self.parts, self.report.status)
        write_manifest(self.staging, manifest)
        self.report.write(self.staging)
        return list(manifest.files)

    def _build(self, job: Job, captured: Captured) -> Artifact:
        folder = self.staging.parent / "build"
        folder.mkdir()
        artifact = job.build(self.runtime.backend, captured, folder)
        for name in artifact.files:
            (self.staging / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).replace(self.staging / name)
        shutil.rmtree(folder)
        if model := captured.made("onnx"):
            leave_weights_on_disk(model, self.staging, artifact.files)
        return artifact

    def _record_rules(self, rules: RuleReport) -> None:
        for name, record in rules.rules.items():
            if name not in self.report.rules or self.report.rules[name].status != "fired":
                self.report.rules[name] = record
            elif record.calls:
                self.report.rules[name].targets += record.targets

    def _verify(self, verification: Verification) -> None:
        try:
            verification.run()
        except MismatchError as error:
            self.report.error, self.report.stages[-1].status = str(error), FAILED
            error.report = self.report
            tensors = (
                verification.failure.tensors if verification.failure else verification.job.tensors
            )
            manifest = self._manifest([self._part(verification)], FAILED)
            keep_evidence(error, self.staging, manifest, tensors, self.report)
            raise

    def _part(self, verification: Verification) -> Part:
        job = verification.job
        probed = [probe.sizes for probe in verification.result.probes if probe.status == PASSED]
        return Part(
            job.config.build.stem,
            verification.artifact,
            verification.signature,
            [_outline(tensor) for tensor in job.tensors],
            [sizes for index, sizes in enumerate(probed) if sizes and sizes not in probed[:index]],
            self.tolerance,
            bool(job.config.partition),
        )

    def _manifest(self, parts: Sequence[Part], status: str) -> Manifest:
        report = self.report
        files = [name for part in parts for name in part.artifact.files]
        digests = {name: sha256_of(self.staging / name) for name in files}
        changers = [
            n for n, rule in report.rules.items() if rule.calls and rule.rule.changes_results
        ]
        files += [RECIPE] if (self.staging / RECIPE).is_file() else []
        files += [*REPORT_FILES, MANIFEST]
        return Manifest(report.backend, report.precision, parts, files, status, changers, digests)


def _outline(tensor: torch.Tensor) -> dict[str, Any]:
    """Enough to make a like input later, without storing the user's data."""
    values = (
        to_file(tensor).double().nan_to_num(0, 0, 0).flatten() if tensor.numel() else torch.zeros(1)
    )
    return {"shape": list(tensor.shape), "min": float(values.min()), "max": float(values.max())}
