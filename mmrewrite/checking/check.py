"""The check: which probes are run, and what they add up to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from mmrewrite.capture.assumptions import Assumption
from mmrewrite.capture.axes import Axis
from mmrewrite.capture.signature import Sizes
from mmrewrite.checking import sizes as choose
from mmrewrite.checking.beyond import Beyond
from mmrewrite.checking.compare import tolerance_for
from mmrewrite.checking.probing import Failure, Prober
from mmrewrite.checking.randomness import DRAWS, distribution_problem, random_outputs
from mmrewrite.checking.reference import Tensors
from mmrewrite.checking.results import FAILED, NOT_RUN, PASSED, CheckResult
from mmrewrite.checking.sizes import describe

SMALL = 2**16  # elements in the largest tensor of a model that is cheap to probe further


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
        beyond = Beyond(prober, self.assumptions, self.explore, self.result, self.limits)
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
                beyond.start()
        if prober.sizes:
            beyond.finish()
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
        if prober.at_sizes(choose.ODD, odd, True) in (None, prober.sizes):
            return False
        if not prober.at_values(
            "larger values", "wide", "large", sizes=self._sparing(prober.sizes)
        ):
            return False
        self.result.notes.append(
            f"The model is costly to run, so most probes had {batch.name}={batch.nearest(1)}, "
            "as the latency does. `mmrewrite check` probes more sizes of that axis."
        )
        return True

    def _sparing(self, sizes: Sizes) -> Sizes:
        return {**sizes, self.spared.name: self.spared.nearest(1)} if self.spared else sizes

    def _probe_usual_sizes(self) -> None:
        prober, axes, start = self.prober, self.prober.signature.axes, self.prober.sizes
        asked = dict(self.sizes)
        for axis in axes.values():
            for bound, size in (("min", axis.smallest), ("max", axis.largest)):
                if size is not None and getattr(axis, bound) is not None:
                    asked[f"{bound} of {axis.name}"] = {**start, axis.name: size}
        for name, choices in choose.together(axes, start):
            if self.spared and name != choose.ODD:
                choices = [*map(self._sparing, choices), *choices]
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

    def _conclude(self) -> None:
        prober, result = self.prober, self.result
        result.probes = prober.results
        for spec in prober.judge.outputs:
            result.tolerances[spec.name] = tolerance_for(spec.dtype, prober.judge.tolerance)
            if all(verdict.excused.get(spec.name) for verdict in prober.verdicts):
                result.not_run.append(
                    f"Rounding alone changes all of {spec.name}, so comparing it shows nothing."
                )
        result.latency_ms = prober.latency_ms(self._sparing(prober.sizes))
        result.status = FAILED if prober.failures else NOT_RUN if result.not_run else PASSED
