"""Check a job's files, and turn what the check found into a result or an error."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from mmrewrite.backends.base import Artifact, NotRunnable
from mmrewrite.capture.captured import Captured
from mmrewrite.capture.inputs import Inputs
from mmrewrite.capture.locations import at
from mmrewrite.checking.blame import Inquiry, line_of_node_in
from mmrewrite.checking.branches import Branches
from mmrewrite.checking.check import Check
from mmrewrite.checking.compare import compare_roughly, tolerance_for
from mmrewrite.checking.divergence import run_program
from mmrewrite.checking.isolation import Suspect
from mmrewrite.checking.judge import Judge
from mmrewrite.checking.narrowing import broken_by, narrowed
from mmrewrite.checking.operator_pieces import wrong_operators
from mmrewrite.checking.probing import Failure, Prober, Run
from mmrewrite.checking.reference import Tensors
from mmrewrite.checking.results import CheckResult
from mmrewrite.checking.rule_pieces import wrong_rules
from mmrewrite.checking.runtime_process import Runtime, RuntimeFailed
from mmrewrite.checking.sizes import describe
from mmrewrite.checking.statefulness import check_state
from mmrewrite.config import IrConfig
from mmrewrite.core.memory import reusing_freed_memory
from mmrewrite.core.progress import listening, report_progress
from mmrewrite.core.report import RuleReport
from mmrewrite.core.sections import collecting_sections
from mmrewrite.deploy.job import Definition, Job
from mmrewrite.errors import ExportError, RewriteError, summarize
from mmrewrite.runtime.signature import Signature
from mmrewrite.torch_compat.export_program import has_data_dependent_sizes

_REPLAYABLE = ("function", "module", "source")
_TRIAL = "a trial"  # the runtime's slot for files other than the model's


def _has_control_flow(program: Any) -> bool:
    """Blocks under `no_grad` or `autocast` are subgraphs too, but they always run."""
    names = (name for name, _ in program.graph_module.named_modules())
    return any(name and not name.rpartition(".")[2].startswith("submod_") for name in names)


@dataclass
class Verification:
    """`captured` is None for files that were made earlier. `run` fills in the last three fields."""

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
    narrowing: str | None = None  # says how the ranges of sizes were narrowed

    @property
    def rules(self) -> RuleReport:
        return self.captured.lowering.activation.plan.report if self.captured else RuleReport()

    def run(self) -> None:
        """Raise `ExportError` unless the files are right. Narrows `signature` to what was shown."""
        run = self._open()
        check = self._check(run or self._run_program)
        updates = self._updates(check.prober)
        if not (run or self._program):
            return
        if run:
            check.isolate = self._suspects
        with reusing_freed_memory():
            check.run()
        narrow = self.job.config.ir.narrow
        if narrow and check.failure and (within := narrowed(check)):
            self._announce(within.prober.signature, check)
            check = within
        signature, self.failure = check.conclude(), check.failure
        if self.failure:
            raise self._inquiry(check, self.failure).error()
        self.signature = dataclasses.replace(signature, updates=updates)

    @property
    def _program(self) -> Any:
        return self.captured and self.captured.made("program")

    def _announce(self, signature: Signature, failed: Check) -> None:
        assert failed.failure is not None
        broken = broken_by(failed, failed.failure)[0]
        limits = "; ".join(signature.narrower_than(self.signature))
        self.narrowing = (
            f"The file is wrong at {describe(failed.failure.sizes)}, so it is delivered for these "
            f"sizes only, which load() enforces: {limits}."
            + (f" Capture assumed {broken[0]}" if broken else "")
        )
        self.result.notes.append(self.narrowing)

    def _open(self) -> Run | None:
        """Where the runtime can't run the files, the stages before it are still checked."""
        try:
            self.runtime.open(self.folder, self.artifact)
        except NotRunnable as error:
            self.result.not_run.append(f"The files were not run. {error}")
            return None
        except RuntimeFailed as error:
            line = line_of_node_in(str(error), self.captured)
            raise ExportError(
                f"{self.runtime.backend.name} can't load the exported file: {error}{at(line)}\n"
                "A rule can replace that operator, or cast round it."
            ) from None
        return self.runtime.run

    def _suspects(self) -> Iterator[Suspect]:
        """Test each fired rule alone, and then each translation of an operator to ONNX."""
        job, captured = self.job, self.captured
        if captured is None:
            return
        report_progress("Testing rules and operators alone")
        plan = captured.lowering.activation.plan
        yield from wrong_rules(job.reference, job.tensors, plan, job.context)
        if captured.lowering.exporter != "dynamo" or self._changers():
            return
        bits = self.runtime.backend.integer_bits
        try:
            with tempfile.TemporaryDirectory() as folder:
                export = functools.partial(self._export_pieces, Path(folder))
                suspects = wrong_operators(captured.program, job.tensors, export, bits)
        except RewriteError as error:
            suspects = []
            self.result.notes.append(f"The operators could not be tested alone: {summarize(error)}")
        finally:
            job.reference.state.restore()
        yield from suspects

    def _export_pieces(self, folder: Path, pieces: nn.Module, operands: Tensors) -> Run:
        config = self.job.config
        config = dataclasses.replace(
            config,
            ir=IrConfig(config.ir.opset_version, optimize=config.ir.optimize),
            build=dataclasses.replace(config.build, precision="fp32"),
            ranges={},
        )
        with listening(None), collecting_sections():
            job = Job(pieces, Inputs(tuple(operands)), config)
            with job.capturing() as captured:
                artifact = job.build(self.runtime.backend, captured, folder)
        self.runtime.open(folder, artifact, _TRIAL)
        return functools.partial(self.runtime.run, slot=_TRIAL)

    def _run_program(self, tensors: Tensors, eager_seconds: float) -> tuple[list[Any], float]:
        assert self.captured is not None
        try:
            return run_program(self.captured.program, tensors), math.nan
        except Exception as error:
            raise RuntimeFailed(summarize(error)) from error
        finally:
            self.job.reference.state.restore()

    def _changers(self) -> list[str]:
        """The rules that change results in a way that the reference can't follow."""
        return [
            record.name
            for record in self.rules.fired()
            if record.rule.changes_results and record.rule.registry.kind not in _REPLAYABLE
        ]

    def _check(self, run: Run) -> Check:
        job, captured, program = self.job, self.captured, self._program
        names = [spec.name for spec in self.signature.outputs]
        judge = Judge(job.reference, job.first, names, self.tolerance)
        for name in self._changers():
            judge.abstains = True
            self.result.not_run.append(
                f"{name} changes results and can't run in PyTorch, so the files were run but "
                "their outputs were not compared."
            )
        prober = Prober(self.signature, job.tensors, judge, run)
        prober.integer_bits = self.runtime.backend.integer_bits
        if captured:
            assumptions, prober.largest_value = captured.assumptions(), captured.largest_value
        else:
            sizes = self.signature.sizes_of(job.roomy_example())
            assumptions = list(job.assumptions_at(sizes)) if sizes else []
        follows = not program or has_data_dependent_sizes(program) or _has_control_flow(program)
        return Check(
            prober,
            assumptions,
            self.inputs,
            job.asked_sizes,
            job.assumptions_at,
            branches=Branches.of(program, job.reference) if program else None,
            follows_data=follows,
            result=self.result,
        )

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
                self.runtime.open(Path(folder), artifact, _TRIAL)
                return self.runtime.run(tensors, self.job.first.seconds, _TRIAL)[0]

        return Inquiry(
            check,
            failure,
            self.captured,
            rules,
            lambda without: self.job.context(definitions(without)),
            export if self.captured else None,
            not self.job.config.ir.narrow,  # or else that was tried
        )

    def _rules_that_explain(self, check: Check, failure: Failure) -> RuleReport:
        """Files made earlier are put down to today's rules only if those give the same results."""
        context, tensors = self.job.context(), failure.tensors
        with contextlib.suppress(Exception):
            ruled = self.job.reference.run(tensors, rules=context)
            if not failure.crashed and context.report.fired():
                actual = check.prober.run(tensors, ruled.seconds)[0]
                pairs = zip(ruled.outputs, actual, strict=True)
                if not any(compare_roughly(a, b, tolerance_for(a.dtype)).problem for a, b in pairs):
                    return context.report
        return RuleReport()
