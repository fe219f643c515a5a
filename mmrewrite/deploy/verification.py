"""Check a job's files, and turn what the check found into a result or an error."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mmrewrite.backends.base import Artifact, NotRunnable
from mmrewrite.capture.axes import Axis
from mmrewrite.capture.captured import Captured
from mmrewrite.capture.locations import at
from mmrewrite.capture.signature import Signature
from mmrewrite.checking.blame import Inquiry, line_of_node_in
from mmrewrite.checking.check import Check
from mmrewrite.checking.compare import compare, tolerance_for
from mmrewrite.checking.divergence import run_program
from mmrewrite.checking.judge import Judge
from mmrewrite.checking.probing import Failure, Prober, Run
from mmrewrite.checking.reference import Tensors
from mmrewrite.checking.results import NOT_RUN, PASSED, CheckResult
from mmrewrite.checking.runtime import Runtime, RuntimeFailed
from mmrewrite.checking.sizes import batch_axis
from mmrewrite.checking.statefulness import check_state
from mmrewrite.core.environment import Environment
from mmrewrite.core.progress import listening
from mmrewrite.core.report import RuleReport
from mmrewrite.core.sections import collecting_sections
from mmrewrite.deploy.job import Definition, Job
from mmrewrite.errors import ExportError, summarize
from mmrewrite.internals.export_program import has_data_dependent_sizes
from mmrewrite.internals.gpus import gpus_in_use

_REPLAYABLE = ("function", "module", "source")
COSTLY = 2 * 10**9  # multiplications in one call, about those of ResNet-18 on one image
SLOW_TO_LOAD = 2**29  # bytes, which take a second or more


class _NothingToRun(Exception):
    """There is neither a runtime for the files nor a program to run in their place."""


def _has_control_flow(program: Any) -> bool:
    """Blocks under `no_grad` or `autocast` are subgraphs too, but they always run."""
    names = (name for name, _ in program.graph_module.named_modules())
    return any(name and not name.rpartition(".")[2].startswith("submod_") for name in names)


@dataclass
class Verification:
    """`captured` is None for files that were made earlier. `run` fills in the last two fields."""

    job: Job
    runtime: Runtime
    folder: Path
    artifact: Artifact
    signature: Signature
    captured: Captured | None = None
    tolerance: float | None = None
    inputs: Mapping[str, Tensors] = field(default_factory=dict)
    result: CheckResult = field(default_factory=CheckResult)
    failure: Failure | None = None

    @property
    def rules(self) -> RuleReport:
        return self.captured.lowering.activation.plan.report if self.captured else RuleReport()

    def run(self) -> None:
        """Raise `ExportError` unless the files are right. Narrows `signature` to what was shown."""
        check = self._check(lambda tensors, seconds: self._opened(tensors, seconds))
        if self._weights_dwarf_activations(check.prober):
            self.runtime.begin_opening(self.folder, self.artifact)
        updates = self._updates(check.prober)
        try:
            self.failure = check.run()
        except _NothingToRun:
            return
        if self.failure:
            raise self._inquiry(check, self.failure).error()
        if self.result.status == PASSED and self.result.not_run:
            self.result.status = NOT_RUN
        self.signature = dataclasses.replace(self.signature.narrowed(check.limits), updates=updates)

    def _weights_dwarf_activations(self, prober: Prober) -> bool:
        """Then loading beside PyTorch's runs saves much time, and adds little to the peak."""
        stored = sum((self.folder / name).stat().st_size for name in self.artifact.files)
        return stored > max(SLOW_TO_LOAD, 32 * 4 * prober.cost(prober.sizes))

    @cached_property
    def _opened(self) -> Run:
        """Where the runtime can't run the files, the stages before it are still checked."""
        name = self.runtime.backend.name
        try:
            self.runtime.open(self.folder, self.artifact)
        except NotRunnable as error:
            self.result.not_run.append(f"The files were not run. {error}")
            if self.captured and self.captured.made("program"):
                return self._run_program
            raise _NothingToRun from None
        except RuntimeFailed as error:
            line = line_of_node_in(str(error), self.captured)
            raise ExportError(
                f"{name} can't load the exported file: {error}{at(line)}\n"
                "A rule can replace that operator, or cast round it."
            ) from None
        return self.runtime.run

    def _run_program(self, tensors: Tensors, eager_seconds: float) -> tuple[list[Any], float]:
        assert self.captured is not None
        try:
            return run_program(self.captured.program, tensors), math.nan
        except Exception as error:
            raise RuntimeFailed(summarize(error)) from error
        finally:
            self.job.reference.state.restore()

    def _check(self, run: Run) -> Check:
        job, captured = self.job, self.captured
        judge = Judge(job.reference, self.signature.outputs, self.tolerance)
        for record in self.rules.fired():
            if record.rule.changes_results and record.rule.registry.kind not in _REPLAYABLE:
                judge.abstains = True
                self.result.not_run.append(
                    f"{record.name} changes results and can't run in PyTorch, so the files were "
                    "run but their outputs were not compared."
                )
        program = captured and captured.made("program")
        cost = captured.largest_value if captured else lambda sizes: 0
        if captured:
            assumptions = captured.assumptions()
        else:
            sizes = self.signature.sizes_of(job.roomy_example())
            assumptions = list(job.assumptions_at(sizes)) if sizes else []
        return Check(
            Prober(self.signature, job.tensors, job.first, judge, run, cost),
            assumptions,
            self.inputs,
            job.asked_sizes,
            job.assumptions_at,
            not program or has_data_dependent_sizes(program) or _has_control_flow(program),
            self.result,
            self._spared_axis(),
        )

    def _spared_axis(self) -> Axis | None:
        """A check on its own, or a strict one, takes the time that it needs. A GPU needs little."""
        job = self.job
        is_strict = Environment.of(job.config.raw, job.config.backend).strict
        if not self.captured or is_strict or gpus_in_use() or job.reference.products < COSTLY:
            return None
        return batch_axis(self.signature, self.signature.sizes_of(job.tensors))

    def _updates(self, prober: Prober) -> dict[str, str]:
        job, signature = self.job, self.signature
        calls = [job.tensors, prober.fresh(job.tensors, "near")]
        exposed = check_state(job.reference, signature, calls, job.first)
        if len(signature.outputs) != len(job.first.outputs):
            return {}
        return {signature.inputs[i].name: signature.outputs[o].name for i, o in exposed.items()}

    def _inquiry(self, check: Check, failure: Failure) -> Inquiry:
        rules = self.rules if self.captured else self._rules_that_explain(check, failure)

        def definitions(names: Collection[str]) -> list[Definition]:
            return [rules.rules[name].rule.definition for name in names]

        def export(without: Collection[str], tensors: Tensors) -> Tensors:
            with tempfile.TemporaryDirectory() as folder, listening(None), collecting_sections():
                with self.job.capturing(definitions(without)) as captured:
                    artifact = self.job.build(self.runtime.backend, captured, Path(folder))
                self.runtime.open(Path(folder), artifact)
                return self.runtime.run(tensors, failure.expected.seconds)[0]

        return Inquiry(
            check,
            failure,
            self.captured,
            rules,
            lambda without: self.job.context(definitions(without)),
            export if self.captured else None,
        )

    def _rules_that_explain(self, check: Check, failure: Failure) -> RuleReport:
        """Files made earlier are put down to today's rules only if those give the same results."""
        context, tensors = self.job.context(), failure.tensors
        with contextlib.suppress(Exception):
            ruled = self.job.reference.run(tensors, rules=context)
            if not failure.crashed and context.report.fired():
                actual = check.prober.run(tensors, ruled.seconds)[0]
                pairs = zip(ruled.outputs, actual, strict=True)
                if not any(compare(a, b, tolerance_for(a.dtype)).problem for a, b in pairs):
                    return context.report
        return RuleReport()
