"""The check: which probes are run, and what they add up to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mmrewrite.capture.sizes.assumptions import Assumption
from mmrewrite.checking.branches import Branches
from mmrewrite.checking.guard_probes import GuardProbes
from mmrewrite.checking.isolation import Suspect
from mmrewrite.checking.probing import Failure, Prober
from mmrewrite.checking.randomness import DRAWS, distribution_problem, is_repeatable, random_outputs
from mmrewrite.checking.reference import Tensors
from mmrewrite.checking.results import FAILED, NOT_RUN, PASSED, CheckResult
from mmrewrite.checking.size_probes import SizeProbes
from mmrewrite.checking.steering import steer
from mmrewrite.checking.value_probes import probe_values
from mmrewrite.comparison import tolerance_for
from mmrewrite.runtime.axes import Axis
from mmrewrite.runtime.signature import Signature, Sizes


@dataclass
class Check:
    """`inputs` and `sizes` are probes that the user asked for, by name.

    `explore(sizes)` returns the assumptions of a capture at other sizes, and `isolate()` the rules
    and operators that are wrong on their own. `streams(prober)` probes with consecutive calls.
    After `run`, `result` has what the values showed.
    """

    prober: Prober
    assumptions: list[Assumption] = field(default_factory=list)
    inputs: Mapping[str, Tensors] = field(default_factory=dict)
    sizes: Mapping[str, Sizes] = field(default_factory=dict)
    explore: Callable[[Sizes], Sequence[Assumption]] = lambda sizes: ()
    isolate: Callable[[], Iterable[Suspect]] = tuple
    streams: Callable[[Prober], None] = lambda prober: None
    branches: Branches | None = None
    follows_data: bool = False
    result: CheckResult = field(default_factory=CheckResult)

    def __post_init__(self) -> None:
        self._of_sizes, self._limits = CheckResult(), list[Axis]()

    @property
    def failure(self) -> Failure | None:
        return next(iter(self.prober.failures), None)

    def run(self) -> None:
        prober = self.prober
        prober.watchers += [self.branches.record] if self.branches else []
        random = self._set_aside_random_outputs()
        prober.at_inputs("the example", prober.example, prober.judge.first)
        self._require_repeatable()
        self._compare_distributions(random)
        for name, tensors in self.inputs.items():
            prober.at_inputs(name, tensors)
        if prober.example and not prober.halted:
            self._probe_values()
        self._probe_sizes()

    def within(self, signature: Signature) -> Check:
        """Probe the sizes again, within narrower ranges."""
        other = replace(self, prober=self.prober.within(signature))
        other._probe_sizes(throughout=True)
        return other

    def conclude(self) -> Signature:
        """Complete `result`. Return the signature, less the sizes that could not be tested."""
        prober, result = self.prober, self.result
        result.probes, result.assumptions = prober.results, self._of_sizes.assumptions
        result.notes += self._of_sizes.notes
        result.not_run += self._of_sizes.not_run
        for spec in prober.signature.outputs:
            result.tolerances[spec.name] = tolerance_for(spec.dtype, prober.judge.tolerance)
            if all(verdict.excused.get(spec.name) for verdict in prober.verdicts):
                result.not_run.append(
                    f"Rounding alone changes all of {spec.name}, so comparing it shows nothing."
                )
        self._note_differences()
        if self.branches and not prober.failures:
            self.branches.report(result)
        result.latency_ms = prober.latency_ms()
        result.status = FAILED if prober.failures else NOT_RUN if result.not_run else PASSED
        return prober.signature.narrowed(self._limits)

    def _probe_values(self) -> None:
        prober, result = self.prober, self.result
        if not (probe_values(prober, result, self.follows_data) or self.inputs or prober.halted):
            result.not_run.append(
                "The model rejected every other value tried. Give some in check_inputs."
            )
        for suspect in () if prober.halted else self.isolate():
            steer(prober, suspect)
            if prober.halted:
                return
            note = f"{suspect} No input of the model was found that shows this."
            prober.noted.setdefault(f"{suspect.piece.name} {suspect.piece.line}", note)

    def _probe_sizes(self, throughout: bool = False) -> None:
        prober = self.prober
        self.streams(prober)
        if prober.sizes and not prober.halted:
            probes = SizeProbes(prober, self.sizes, self._of_sizes, self._limits)
            probes.run()
            GuardProbes(prober, self.assumptions, self.explore, self._of_sizes, self._limits).run()
            probes.run_long()  # after the assumptions behind harmless branches are known
            if throughout and not prober.failures:
                probes.run_throughout()
        if self.branches and not prober.failures:
            self.branches.search(prober)

    def _set_aside_random_outputs(self) -> set[int]:
        prober, judge = self.prober, self.prober.judge
        random = random_outputs(judge.reference, prober.example, judge.first) - {*judge.unjudged}
        judge.unjudged = {*judge.unjudged, *random}
        return random

    def _require_repeatable(self) -> None:
        """A model that moves by itself would have any difference excused as rounding."""
        prober, judge = self.prober, self.prober.judge
        is_excused = any(verdict.excused for verdict in prober.verdicts)
        if is_excused and not is_repeatable(judge.reference, prober.example):
            self._fail_at_random(
                "the model's own result changes from call to call under one seed, as with a clock "
                "or a generator that nothing seeds, and a file can't follow that"
            )

    def _fail_at_random(self, problem: str) -> None:
        prober = self.prober
        failure = Failure("the example", prober.sizes, prober.example, prober.judge.first, problem)
        prober.failures.append(replace(failure, is_given=True, is_of_distribution=True))
        prober.halted = True

    def _compare_distributions(self, random: set[int]) -> None:
        prober, judge = self.prober, self.prober.judge
        if not random or prober.failures or judge.abstains:
            return
        expected = [judge.reference.run(prober.example, seed=n).outputs for n in range(DRAWS)]
        actual = [prober.run(prober.example, judge.first.seconds)[0] for _ in range(DRAWS)]
        for index in sorted(random):
            name = judge.name(index)
            draws = ([outputs[index] for outputs in side] for side in (expected, actual))
            if problem := distribution_problem(*draws):
                self._fail_at_random(f"{name} {problem}")
            self.result.not_run.append(
                f"{name} is random by design, so its values were not compared; only their mean "
                f"and spread over {DRAWS} calls were."
            )

    def _note_differences(self) -> None:
        """Differences that are no fault of the file's."""
        result = self.result
        result.notes += self.prober.noted.values()
        excused = dict.fromkeys(name for each in self.prober.verdicts for name in each.excused)
        if excused:
            result.notes.append(
                f"On some probes {', '.join(excused):.200} differs, but only as far as rounding, "
                "or a tie whose order PyTorch leaves open, moves it in the original model."
            )
