"""Compare all the outputs of one call with the original model's."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from mmrewrite.checking.reference import Outcome, Reference, Tensors
from mmrewrite.checking.rounding import MARGIN, ULPS, Spread, measure, noisy_runs
from mmrewrite.comparison import (
    FLOOR,
    compare,
    error_if_slight,
    is_exact,
    limits_for,
    scale_of,
    share_of_scale,
    tolerance_for,
)

ORDINARY = 1e-5  # of an output's largest value: the most noise that carries over to other probes
REDUCED = 128  # times float32's noise, which at its strongest is then about float16's


@dataclass
class Verdict:
    """`problem` is None if the call is right.

    `excused` are outputs that differ only by rounding, or in the order of ties.
    """

    errors: dict[str, float] = field(default_factory=dict)
    problem: str | None = None
    excused: dict[str, bool] = field(default_factory=dict)  # and whether rounding swamps them


@dataclass
class Judge:
    """`first` is the example's outcome, and `tolerance` what a reduced precision allows.

    Outputs in `unjudged` have no one right value.
    """

    reference: Reference
    first: Outcome
    names: Sequence[str] = ()
    tolerance: float | None = None
    unjudged: Collection[int] = ()
    abstains: bool = False  # no output has a known right value
    _noise: dict[tuple[int, torch.Size], torch.Tensor] = field(default_factory=dict)
    _last: tuple[Tensors, float, Iterator[Tensors]] | None = None

    def __call__(
        self, tensors: Tensors, expected: Outcome, actual: Tensors, measure_noise: bool = True
    ) -> Verdict:
        if self.abstains:
            return Verdict()
        if len(actual) != len(expected.outputs):
            return Verdict(problem=f"there are {len(actual)} outputs, not {len(expected.outputs)}")
        verdict, problems, spreads = Verdict(), {}, {}
        for index, (want, got) in enumerate(zip(expected.outputs, actual, strict=True)):
            if index in self.unjudged:
                continue
            if want.dtype is got.dtype and torch.equal(want, got):
                verdict.errors[self.name(index)] = 0.0
                continue
            tolerance = tolerance_for(expected.dtypes[index], self.tolerance)
            if (error := error_if_slight(want, got, tolerance)) is not None:
                verdict.errors[self.name(index)] = error
                continue
            limits = self._limits(index, want, tolerance)
            if not measure_noise:
                limits += tolerance * scale_of(want)
            difference = compare(want, got, limits)
            verdict.errors[self.name(index)] = difference.error
            if difference.problem:
                problems[index], spreads[index] = difference.problem, Spread(want, got, limits)
        if spreads and measure_noise:
            for index in measure(self._runs(tensors, self._coarseness(spreads)), spreads):
                self._excuse(verdict, index, spreads[index])
                del problems[index]
        wrong = [f"{self.name(index)} {problem}" for index, problem in problems.items()]
        others = f"; {len(wrong)} outputs differ in all" if len(wrong) > 1 else ""
        verdict.problem = wrong[0] + others if wrong else None
        return verdict

    def name(self, index: int) -> str:
        return self.names[index] if index < len(self.names) else f"output {index}"

    @functools.cached_property
    def _usual(self) -> list[float]:
        return [scale_of(output) for output in self.first.outputs]

    def _limits(self, index: int, want: torch.Tensor, tolerance: float) -> torch.Tensor:
        """An output that is tiny by nature has a floor to match."""
        usual = self._usual[index] if index < len(self._usual) else 0
        limits = limits_for(want, tolerance, min(FLOOR, tolerance * usual) or FLOOR)
        if (noise := self._noise.get((index, want.shape))) is not None:
            limits += noise * scale_of(want)
        return limits

    def _runs(self, tensors: Tensors, coarseness: float) -> Iterator[Tensors]:
        """The last probe's runs are kept, as the search for a cause judges it many times."""
        if not self._last or self._last[0] is not tensors or self._last[1] != coarseness:
            self._last = tensors, coarseness, noisy_runs(self.reference, tensors, coarseness)
        runs, kept = itertools.tee(self._last[2])
        self._last = tensors, coarseness, kept
        return runs

    def _coarseness(self, spreads: Mapping[int, Spread]) -> float:
        """For integers, such as an argmax, all that a reduced precision allows is noise."""
        if self.tolerance is None:
            return 1
        is_discrete = all(is_exact(spread.expected.dtype) for spread in spreads.values())
        return max(REDUCED, self.tolerance / (max(ULPS) * 2**-23) if is_discrete else 0)

    def _excuse(self, verdict: Verdict, index: int, spread: Spread) -> None:
        """Keep the ordinary part of the noise, which saves measuring it for every probe."""
        want, name = spread.expected, self.name(index)
        ordinary = self.tolerance or ORDINARY
        if not is_exact(want.dtype) and (scale := scale_of(want)):
            noise = (MARGIN * spread.moved / scale).clamp(max=ordinary).float()
            key = (index, want.shape)
            self._noise[key] = torch.maximum(noise, self._noise.get(key, noise))
        if verdict.errors[name] > tolerance_for(want.dtype, self.tolerance):
            verdict.excused[name], errors = spread.is_all_noise(), spread.errors
            verdict.errors[name] = (
                0.0
                if errors is None
                else share_of_scale(want, errors.where(errors <= spread.limits, 0))
            )
