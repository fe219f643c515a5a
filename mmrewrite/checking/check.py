"""The check: which probes are run, and what they add up to."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from mmrewrite.capture.assumptions import Assumption
from mmrewrite.capture.axes import Axis
from mmrewrite.capture.signature import Sizes
from mmrewrite.checking import sizes as choose
from mmrewrite.checking.compare import tolerance_for
from mmrewrite.checking.probing import Failure, Prober
from mmrewrite.checking.randomness import DRAWS, distribution_problem, random_outputs
from mmrewrite.checking.reference import Tensors
from mmrewrite.checking.results import FAILED, NOT_RUN, PASSED, AssumptionResult, CheckResult

TRIES = 5  # sizes to try beyond an assumption before concluding that the model accepts none
SMALL = 2**16  # elements in the largest tensor of a model that is cheap to probe further
EXPLORATIONS = 4  # captures made beyond a branch, to find the branches behind it


@dataclass
class Check:
    """`inputs` and `sizes` are probes that the user asked for, by name.

    `explore(sizes)` returns the assumptions of a capture at other sizes. `spared` is a batch axis
    to keep small wherever a probe is about something else. After `run`, `limits` has the ranges
    beyond which an assumption could not be tested.
    """

    prober: Prober
    assumptions: list[Assumption] = field(default_factory=list)
    inputs: Mapping[str, Tensors] = field(default_factory=dict)
    sizes: Mapping[str, Sizes] = field(default_factory=dict)
    explore: Callable[[Sizes], Sequence[Assumption]] = lambda sizes: ()
    follows_data: bool = False
    result: CheckResult = field(default_factory=CheckResult)
    spared: Axis | None = None
    limits: list[Axis] = field(default_factory=list)

    def run(self) -> Failure | None:
        """Fill in `result`, and return the first failure."""
        prober = self.prober
        random = self._set_aside_random_outputs()
        with contextlib.nullcontext() if random else prober.pytorch_first():
            prober.at_inputs("the example", prober.example, prober.first)
            self._compare_distributions(random)
            for name, tensors in self.inputs.items():
                prober.at_inputs(name, tensors)
            if prober.example and not self._probe_values_sparingly():
                self.spared = None
                self._probe_values()
            if self.follows_data:
                for style in ("faint", "low", "high"):
                    prober.at_values(f"{style} values", style)
            if prober.sizes:
                self._probe_usual_sizes()
        if prober.sizes:
            self._probe_assumptions()
        failure = self._failure()
        self._conclude()
        return failure

    def _failure(self) -> Failure | None:
        """A spared probe changes values and sizes at once. See whether the values alone will do."""
        prober = self.prober
        if not prober.failures:
            return None
        first, count = prober.failures[0], len(prober.failures)
        if self.spared and first.sizes != prober.sizes and not first.crashed:
            prober.halted = False
            self._probe_values()
        return next(iter(prober.failures[count:]), first)

    def _set_aside_random_outputs(self) -> set[int]:
        prober, judge = self.prober, self.prober.judge
        random = random_outputs(judge.reference, prober.example, prober.first) - {*judge.unjudged}
        judge.unjudged = {*judge.unjudged, *random}
        return random

    def _compare_distributions(self, random: set[int]) -> None:
        prober, judge = self.prober, self.prober.judge
        if not random or prober.failures or judge.abstains:
            return
        expected = [judge.reference.run(prober.example, seed=n).outputs for n in range(DRAWS)]
        actual = [prober.run(prober.example, prober.first.seconds)[0] for _ in range(DRAWS)]
        for index in sorted(random):
            name = judge.outputs[index].name
            draws = ([outputs[index] for outputs in side] for side in (expected, actual))
            if problem := distribution_problem(*draws):
                problem = f"{name} {problem}"
                prober.failures.append(
                    Failure("the example", prober.sizes, prober.example, prober.first, problem)
                )
                prober.halted = True
            self.result.not_run.append(
                f"{name} is random by design, so its values were not compared; only their mean "
                f"and spread over {DRAWS} calls were."
            )

    def _probe_values(self) -> None:
        prober = self.prober
        accepted = prober.at_values("other values", "near", "near", "close")
        accepted |= prober.at_values("larger values", "wide", "large")
        if not (accepted or self.inputs or prober.halted):
            self.result.not_run.append(
                "The model rejected every other value tried. Give some in check_inputs."
            )

    def _probe_values_sparingly(self) -> bool:
        """Every size probe has other values. Say whether one of those and larger values ran."""
        prober, batch = self.prober, self.spared
        if batch is None:
            return False
        odd = dict(choose.together(prober.signature.axes, prober.sizes))[choose.ODD]
        few = {**prober.sizes, batch.name: batch.nearest(1)}
        if prober.at_sizes(choose.ODD, odd, True) in (None, prober.sizes):
            return False
        if not prober.at_values("larger values", "wide", "large", sizes=few):
            return False
        self.result.notes.append(
            f"The model is costly to run, so most probes had {batch.name}={batch.nearest(1)}. "
            "`mmrewrite check` probes more sizes of that axis."
        )
        return True

    def _probe_usual_sizes(self) -> None:
        prober, axes, start = self.prober, self.prober.signature.axes, self.prober.sizes
        asked = dict(self.sizes)
        for axis in axes.values():
            for bound, size in (("min", axis.smallest), ("max", axis.largest)):
                if size is not None and getattr(axis, bound) is not None:
                    asked[f"{bound} of {axis.name}"] = {**start, axis.name: size}
        for name, choices in choose.together(axes, start):
            if self.spared and name != choose.ODD:
                few = {self.spared.name: self.spared.nearest(1)}
                choices = [*({**sizes, **few} for sizes in choices), *choices]
            prober.at_sizes(name, choices)
        for name, sizes in asked.items():
            if prober.is_affordable(sizes) or (name in self.sizes and prober.cost(sizes) < 2**28):
                prober.at_sizes(name, [sizes])
            else:
                self.result.notes.append(f"The {name}, {describe(sizes)}, is too large to probe.")
        self._probe_each_axis()
        if prober.cost(start) <= SMALL:
            for name, sizes in choose.scattered(axes, start):
                if prober.cost(sizes) <= 16 * SMALL:
                    prober.at_sizes(name, [sizes], True)

    def _probe_each_axis(self) -> None:
        """Shrink each axis alone, and grow alone those that the model wouldn't move together."""
        prober, axes, start = self.prober, self.prober.signature.axes, self.prober.sizes
        for name, axis in axes.items():
            seen = [sizes[name] for sizes in prober.probed()]
            if len(axes) > 1 or min(seen, default=0) > axis.smallest:
                prober.at_sizes(f"small {name}", choose.alone(axis, start, upwards=False), True)
            if max(seen, default=0) <= start[name]:
                prober.at_sizes(f"larger {name}", choose.alone(axis, start, upwards=True), True)
            if all(sizes[name] == start[name] for sizes in prober.probed()):
                self._try_with_equal_axes(axis)
        least = {name: min(sizes[name] for sizes in [start, *prober.probed()]) for name in axes}
        prober.at_sizes("smallest sizes that the model takes", [least], True)
        odd = [name for name in axes if all(sizes[name] % 2 for sizes in prober.probed())]
        even = {name: axes[name].nearest(start[name] + 1) for name in odd}
        prober.at_sizes("even sizes", [{**start, **even}], True)

    def _try_with_equal_axes(self, axis: Axis) -> None:
        """Two names may stand for one size.

        If not that either, the axis is held at the example's.
        """
        prober, axes, start = self.prober, self.prober.signature.axes, self.prober.sizes
        size = start[axis.name]
        twins = [name for name in axes if start[name] == size]
        choices = [
            {**start, **{name: axes[name].nearest(sizes[axis.name]) for name in twins}}
            for sizes in choose.alone(axis, start, upwards=True)
        ]
        if (
            choices
            and not prober.at_sizes(f"larger {axis.name}", choices, True)
            and not prober.halted
        ):
            self.limits.append(Axis(axis.name, size, max(size, 1)))
            self.result.not_run.append(
                f"The model rejected every other size tried for {axis.name}, so load() allows only "
                f"{size}. If it takes others, show one in check_inputs."
            )

    def _probe_assumptions(self) -> None:
        ordered = sorted(self.assumptions, key=lambda assumption: not assumption.is_branch)
        queue: list[tuple[Assumption, Sizes]] = [(each, self.prober.sizes) for each in ordered]
        known, explored = {assumption.text for assumption in ordered}, []
        for assumption, start in queue:
            verdict, sizes = self._probe_beyond(assumption, start)
            if verdict:
                line = str(assumption.line or "")
                self.result.assumptions.append(
                    AssumptionResult(choose.readable(assumption), line, verdict)
                )
            if not sizes or not assumption.is_branch or self.prober.failures:
                continue
            if max(sizes[name] for name in assumption.axes) > 2 and sizes not in explored:
                explored.append(sizes)
                for found in self.explore(sizes) if len(explored) <= EXPLORATIONS else ():
                    if found.is_branch and found.text not in known:
                        known.add(found.text)
                        self.assumptions.append(found)
                        queue.append((found, sizes))

    def _probe_beyond(
        self, assumption: Assumption, start: Sizes
    ) -> tuple[str | None, Sizes | None]:
        """Return a verdict, or None if it always holds, and the sizes that passed beyond it."""
        prober = self.prober
        past = [sizes for sizes in prober.probed() if not choose.holds(assumption, sizes)]
        if not past and not prober.halted:
            choices = choose.beyond(assumption, prober.signature.axes, start)
            affordable = [sizes for sizes in choices if prober.is_affordable(sizes)]
            if not affordable:
                return self._leave_untested(assumption, choices), None
            found = prober.at_sizes(
                f"beyond {choose.readable(assumption):.60}", affordable[:TRIES], True
            )
            if not found:
                return "the model rejects the sizes beyond it too", None
            past = [found]
        if passed := [sizes for sizes in past if sizes in prober.probed(PASSED)]:
            return f"harmless: the file is right at {describe(passed[0])}", passed[0]
        return (f"the file is wrong at {describe(past[0])}" if past else NOT_RUN), None

    def _leave_untested(self, assumption: Assumption, choices: Sequence[Sizes]) -> str | None:
        """Operators guard against overflow of 32-bit indices, which is not the model's concern."""
        if not choices or (not assumption.is_branch and self.prober.cost(choices[0]) >= 2**30):
            return None
        remedy = "Show an input beyond it in check_inputs, or declare the range."
        if len(assumption.axes) == 1:
            name = assumption.axes[0]
            self.limits.append(Axis(name, max=choices[0][name] - 1))
            remedy = f"load() allows {name} up to {choices[0][name] - 1}. {remedy}"
        self.result.not_run.append(
            f"The file assumes {assumption}, and {describe(choices[0])} is too large to probe. "
            f"{remedy}"
        )
        return NOT_RUN

    def _conclude(self) -> None:
        prober, result = self.prober, self.result
        result.probes = prober.results
        for spec in prober.judge.outputs:
            result.tolerances[spec.name] = tolerance_for(spec.dtype, prober.judge.tolerance)
            if all(verdict.excused.get(spec.name) for verdict in prober.verdicts):
                result.not_run.append(
                    f"Rounding alone changes all of {spec.name}, so comparing it shows nothing."
                )
        if prober.seconds and not math.isnan(prober.seconds[0][1]):
            eager, deployed = (1000 * min(side) for side in zip(*prober.seconds, strict=True))
            result.latency_ms = {"pytorch": eager, "deployed": deployed}
        result.status = FAILED if prober.failures else NOT_RUN if result.not_run else PASSED


def describe(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
