"""Stage 4: run a function's files beside the original model, and give a verdict."""

from __future__ import annotations

import contextlib
import functools
import math
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from mmrewrite.capture.locations import at, line_of_model
from mmrewrite.capture.speedups.allocator import reusing_freed_memory
from mmrewrite.checking.backend_faults import operator_named_in
from mmrewrite.checking.blame import Inquiry
from mmrewrite.checking.branches import Branches
from mmrewrite.checking.check import Check
from mmrewrite.checking.divergence import run_program
from mmrewrite.checking.isolation import Suspect
from mmrewrite.checking.judge import Judge
from mmrewrite.checking.narrowing import broken_by, narrowed
from mmrewrite.checking.operator_pieces import wrong_operators
from mmrewrite.checking.probing import Failure, Prober, Run
from mmrewrite.checking.reference import Tensors
from mmrewrite.checking.results import CheckResult
from mmrewrite.checking.rounded_activations import problem_with_rounding
from mmrewrite.checking.rule_pieces import wrong_rules
from mmrewrite.checking.runtime_process import Runtime, RuntimeFailed
from mmrewrite.checking.sizes import describe
from mmrewrite.checking.state.probes import StreamProbes
from mmrewrite.checking.statefulness import blame_state, check_state
from mmrewrite.comparison import compare_roughly, tolerance_for
from mmrewrite.core.progress import report_failure, report_progress
from mmrewrite.core.quoting import quote
from mmrewrite.core.report import RuleReport
from mmrewrite.core.rule import Definition
from mmrewrite.core.time_limits import SEARCH_SECONDS, SEARCH_VARIABLE, seconds_in
from mmrewrite.deploy.records import BuiltFunction, VerifiedFunction
from mmrewrite.errors import ExportError, MismatchError, RewriteError, summarize
from mmrewrite.quantization.weights.layers import rounding_activations
from mmrewrite.runtime.loader import NotRunnable
from mmrewrite.runtime.signature import Signature
from mmrewrite.torch_compat.export_program import has_control_flow, has_data_dependent_sizes

if TYPE_CHECKING:
    from mmrewrite.deploy.trials import Trials

_REPLAYABLE = ("function", "module", "source")


def verify(built: BuiltFunction, runtime: Runtime, trials: Trials) -> VerifiedFunction:
    """Check the files in `runtime`. Raises `ExportError` only if they can't even be loaded."""
    start, verifier = time.perf_counter(), _Verifier(built, runtime, trials)
    built.function.reference.state.restore()  # the functions of a cut model share its attributes
    try:
        rounds = built.function.request.rounded_weights
        verdict = verifier.run_rounded() if rounds else verifier.run()
    except MismatchError as error:  # the model's own behaviour is one that no file can have
        verdict = verifier.refusing(error, built.function.tensors)
    return replace(verdict, seconds=time.perf_counter() - start)


def unverified(built: BuiltFunction) -> VerifiedFunction:
    """Return the verdict on files whose check was switched off."""
    result = CheckResult(not_run=[*_not_built(built), "The check was switched off."])
    return VerifiedFunction(built, result, built.signature)


def _not_built(built: BuiltFunction) -> list[str]:
    gaps = built.artifact.not_run if built.capture else {}
    return [f"{step}: {reason}" for step, reason in gaps.items()]


class _Verifier:
    def __init__(self, built: BuiltFunction, runtime: Runtime, trials: Trials):
        self.built, self.function, self.runtime, self.trials = (
            built,
            built.function,
            runtime,
            trials,
        )
        self.capture, self.result = built.capture, CheckResult(not_run=_not_built(built))
        self.program = self.capture.program if self.capture else None
        self.rules = self.capture.plan.report if self.capture else RuleReport()
        self._is_announced = self._is_open = False
        # Several steps of the search export the model again, so a large one needs more time.
        exported = built.captured.seconds + built.seconds if built.captured else 0.0
        self._search_seconds = seconds_in(SEARCH_VARIABLE) or max(SEARCH_SECONDS, 2 * exported)

    def run(self) -> VerifiedFunction:
        run = self._open()
        check = self._check(run or self._run_program)
        updates = self._updates(check.prober)
        if not (run or self.program):
            return VerifiedFunction(self.built, self.result, self.built.signature)
        if run:
            check.isolate = self._suspects
        narrowing, may_narrow = None, self.function.request.config.ir.narrow
        if not may_narrow:
            check.prober.announce = self._announce
        with reusing_freed_memory():
            check.run()
        differs = check.failure or any(verdict.excused for verdict in check.prober.verdicts)
        if differs and not self.function.state:  # a result that drifts looks like rounding
            blame_state(self.function.reference, self.function.tensors)
        if may_narrow and check.failure and (within := narrowed(check)):
            narrowing, check = self._narrowing(within.prober.signature, check), within
            self.result.notes.append(narrowing)
        signature = replace(check.conclude(), updates=updates)
        if self.function.state and self.result.latency_ms:  # without the packing of the state
            self.result.latency_ms["pytorch"] = 1000 * self.function.state.seconds
        if failure := check.failure:
            self._announce(failure)
            return self.refusing(self._inquiry(check, failure).error(), failure.tensors)
        return VerifiedFunction(self.built, self.result, signature, narrowing=narrowing)

    def run_rounded(self) -> VerifiedFunction:
        """Probe with activations in float, and then call the files as they are delivered."""
        with self.runtime.exact_activations():
            verdict = self.run()
        if verdict.error or not self._is_open or not (run := self._open()):
            return verdict
        function, tensors = self.function, self.function.tensors
        rounding = rounding_activations(function.request.model)
        simulated = function.reference.run(tensors, under=rounding).outputs
        calls = [run(tensors, function.first.seconds) for _ in range(2)]  # the first warms up
        if self.result.latency_ms:
            self.result.latency_ms["deployed"] = 1000 * calls[-1][1]
        names = [spec.name for spec in self.built.signature.outputs]
        problem = problem_with_rounding(names, function.first.outputs, simulated, calls[-1][0])
        if problem and not self._changers():
            line = line_of_model(function.request.model)
            return self.refusing(MismatchError(f"{problem}{at(line)}", stage="runtime"), tensors)
        return verdict

    def _announce(self, failure: Failure) -> None:
        if not self._is_announced:
            self._is_announced = True
            report_failure(f"{failure} Looking for the cause.")

    def refusing(self, error: MismatchError, tensors: Tensors) -> VerifiedFunction:
        built = self.built
        return VerifiedFunction(
            built, self.result, built.signature, error=error, failing_input=tensors
        )

    def _narrowing(self, signature: Signature, failed: Check) -> str:
        assert failed.failure is not None
        broken = broken_by(failed, failed.failure)[0]
        limits = "; ".join(signature.narrower_than(self.built.signature))
        return (
            f"The file is wrong at {describe(failed.failure.sizes)}, so it is delivered for these "
            f"sizes only, which load() enforces: {limits}."
            + (f" Capture assumed {broken[0]}" if broken else "")
        )

    def _open(self) -> Run | None:
        """Where the runtime can't run the files, the stages before it are still checked."""
        try:
            self.runtime.open(self.built.folder, self.built.artifact)
        except NotRunnable as error:
            self.result.not_run.append(f"The files were not run. {error}")
            return None
        except RuntimeFailed as error:
            found = operator_named_in(str(error), self.capture)
            line = (found and found.line) or line_of_model(self.function.request.model)
            raise ExportError(
                f"{self.runtime.backend.name} can't load the exported file: "
                f"{quote(str(error))}{at(line)}\n"
                "Compute that in another dtype or with other operators, in the model or in a rule "
                "for this backend."
            ) from None
        self._is_open = True
        return self.runtime.run

    def _suspects(self) -> Iterator[Suspect]:
        """Test each fired rule alone, and then each translation of an operator to ONNX."""
        function, capture = self.function, self.capture
        if capture is None:
            return
        report_progress("Testing rules and operators alone")
        reference, tensors = function.reference, function.tensors
        yield from wrong_rules(reference, tensors, capture.plan, function.request.context)
        if capture.program is None or capture.conversion_seconds is None or self._changers():
            return
        try:
            with tempfile.TemporaryDirectory() as folder:
                export = functools.partial(self.trials.export_pieces, Path(folder))
                bits = function.backend.integer_bits
                suspects = wrong_operators(capture.program, tensors, export, bits)
        except RewriteError as error:
            suspects = []
            self.result.notes.append(f"The operators could not be tested alone: {summarize(error)}")
        finally:
            reference.state.restore()
        yield from suspects

    def _run_program(self, tensors: Tensors, seconds: float) -> tuple[list[torch.Tensor], float]:
        assert self.program is not None
        try:
            return run_program(self.program, tensors), math.nan
        except Exception as error:
            raise RuntimeFailed(summarize(error)) from error
        finally:
            self.function.reference.state.restore()

    def _changers(self) -> list[str]:
        """The rules that change results in a way that the reference can't follow."""
        return [
            record.name
            for record in self.rules.fired()
            if record.rule.changes_results and record.rule.registry.kind not in _REPLAYABLE
        ]

    def _check(self, run: Run) -> Check:
        function, program, signature = self.function, self.program, self.built.signature
        names = [spec.name for spec in signature.outputs]
        judge = Judge(function.reference, function.first, names, function.request.tolerance)
        for name in self._changers():
            judge.abstains = True
            self.result.not_run.append(
                f"{name} changes results and can't run in PyTorch, so the files were run but "
                "their outputs were not compared."
            )
        prober = Prober(signature, function.tensors, judge, run)
        prober.integer_bits = function.backend.integer_bits
        if self.capture:
            assumptions, prober.largest_value = self.capture.assumptions, self.capture.largest_value
        else:
            sizes = signature.sizes_of(function.capture_tensors)
            assumptions = self.trials.assumptions_at(sizes) if sizes else []
        branches = Branches.of(program, function.reference) if program else None
        streams = self._streams(prober, bool(branches))
        follows = not program or has_data_dependent_sizes(program) or has_control_flow(program)
        return Check(
            prober,
            list(assumptions),
            function.check_inputs,
            function.asked_sizes,
            self.trials.assumptions_at,
            streams=streams,
            branches=branches,
            follows_data=follows,
            result=self.result,
        )

    def _streams(self, prober: Prober, has_branches: bool) -> Callable[[Prober], None]:
        """Have the probes keep to real state, and return what probes with streams of calls."""
        if (state := self.function.state) is None:
            return lambda prober: None
        probes = StreamProbes(state, prober, has_branches)
        prober.plausible = probes.plausible
        prober.watchers += [probes.start_with] if state.starts_apart else []
        return probes.run

    def _updates(self, prober: Prober) -> dict[str, str]:
        function, signature = self.function, self.built.signature
        calls = [function.tensors, prober.fresh(function.tensors, "near")]
        exposed = check_state(function.reference, signature, calls, function.first)
        if len(signature.outputs) != len(function.first.outputs):
            return {}
        return {signature.inputs[i].name: signature.outputs[o].name for i, o in exposed.items()}

    def _inquiry(self, check: Check, failure: Failure) -> Inquiry:
        request, trials = self.function.request, self.trials
        rules = self.rules if self.capture else self._rules_that_explain(check, failure)

        def definitions(names: Collection[str]) -> list[Definition]:
            return [rules.rules[name].rule.definition for name in names]

        return Inquiry(
            check,
            failure,
            self.capture,
            rules,
            lambda without: request.context(definitions(without)),
            lambda without: trials.run_without(definitions(without), failure.tensors),
            lambda module: trials.run_module(module, failure.tensors),
            trials.raw_onnx,
            not request.config.ir.narrow,  # or else that was tried
            self._search_seconds,
        )

    def _rules_that_explain(self, check: Check, failure: Failure) -> RuleReport:
        """Files made earlier are put down to today's rules only if those give the same results."""
        context, tensors = self.function.request.context(), failure.tensors
        with contextlib.suppress(Exception):
            ruled = self.function.reference.run(tensors, rules=context)
            if not failure.crashed and context.report.fired():
                actual = check.prober.run(tensors, ruled.seconds)[0]
                pairs = zip(ruled.outputs, actual, strict=True)
                if not any(compare_roughly(a, b, tolerance_for(a.dtype)).problem for a, b in pairs):
                    return context.report
        return RuleReport()
