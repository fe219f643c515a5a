"""Run the file and the original on many inputs, and keep what each showed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from mmrewrite.capture.signature import is_integer, to_array
from mmrewrite.capture.sizes.resizing import resized
from mmrewrite.checking.judge import Judge, Verdict
from mmrewrite.checking.linked_inputs import LinkedInputs
from mmrewrite.checking.reference import Outcome, Tensors
from mmrewrite.checking.results import DROPPED, FAILED, PASSED, ProbeResult
from mmrewrite.checking.runtime_process import RuntimeFailed
from mmrewrite.checking.sizes import describe, nearest_allowed
from mmrewrite.checking.values import other_values
from mmrewrite.core.progress import report_progress
from mmrewrite.core.quoting import quote
from mmrewrite.runtime.signature import Signature, Sizes, ValueRange
from mmrewrite.torch_compat.gpus import gpus_in_use

# A probe's largest tensor may have this many elements, or four times as many as the example's.
AFFORDABLE = 2**25

Run = Callable[[Tensors, float], tuple[list[torch.Tensor], float]]
Test = Callable[[Sizes], bool]


@dataclass
class Failure:
    """A probe on which the file is wrong, or, if `crashed`, gives no result."""

    name: str
    sizes: Sizes
    tensors: Tensors
    expected: Outcome
    problem: str
    crashed: bool = False
    is_given: bool = False  # the user's own input
    is_of_distribution: bool = False  # of a random output, so that no one call shows it

    def __str__(self) -> str:
        where = self.name + (f" ({describe(self.sizes)})" if self.sizes else "")
        if self.crashed:
            said = quote(self.problem).rstrip(".")
            return f"The exported file fails in the runtime on {where}: {said}."
        return f"The exported file is wrong on {where}: {self.problem}."


@dataclass
class Prober:
    """`run` runs the file, whose integers have `integer_bits`.

    `largest_value(sizes)` estimates the elements of the model's largest tensor. Each of `watchers`
    is called with the inputs of every probe that passes with no excuse. `plausible` replaces a
    made-up state, among a probe's inputs, by one that the model can have. `announce` is called with
    each failure as soon as it is found.
    """

    signature: Signature
    example: Tensors
    judge: Judge
    run: Run
    largest_value: Callable[[Sizes], int] = lambda sizes: 0
    integer_bits: int = 64
    watchers: list[Callable[[Tensors], None]] = field(default_factory=list)
    plausible: Callable[[Tensors], list[torch.Tensor]] = list
    announce: Callable[[Failure], None] = lambda failure: None

    def __post_init__(self) -> None:
        self.sizes = self.signature.sizes_of(self.example)
        self.results: list[ProbeResult] = []
        self.verdicts: list[Verdict] = []
        self.failures: list[Failure] = []
        self.seconds: list[tuple[float, float]] = []  # at the example's sizes: PyTorch, the file
        self.noted: dict[str, str] = {}  # the first difference of each kind that is no failure
        self.halted = False
        self.generator = torch.Generator().manual_seed(0)
        self._rejected: list[Sizes] = []
        self._accepted: dict[tuple[object, ...], bool] = {}  # by the edge inputs' fingerprints

    @functools.cached_property
    def _linked(self) -> LinkedInputs:
        def accepts(tensors: Tensors) -> bool:
            return isinstance(self.judge.reference.attempt(tensors, self.judge.first), Outcome)

        return LinkedInputs(self.signature, self.example, accepts)

    def within(self, signature: Signature) -> Prober:
        """A new prober for narrower ranges, which keeps the results that lie in them."""
        other = replace(self, signature=signature)
        kept = (result for result in self.results if result.status != FAILED)
        other.results = [result for result in kept if signature.allows(result.sizes)]
        other.verdicts = [verdict for verdict in self.verdicts if not verdict.problem]
        other.seconds, other.noted = self.seconds, self.noted
        return other

    def at_inputs(self, name: str, tensors: Tensors, expected: Outcome | None = None) -> None:
        """Probe with the user's own input."""
        outcome = expected or self.judge.reference.attempt(tensors, limited=False)
        if isinstance(outcome, str):
            self._drop(name, tensors, outcome)
        elif not self.halted:
            self._compare(name, tensors, outcome, is_given=True)

    def at_made_inputs(self, name: str, tensors: Tensors) -> None:
        """Probe with inputs that the check made, if the model accepts them."""
        self._first_accepted(name, [tensors], quiet=True)

    def at_values(self, name: str, *styles: str) -> bool:
        """Probe in the first style that the model accepts, and say whether there was one."""
        choices = (each for style in styles for each in self._variants(lambda: self.example, style))
        return self._first_accepted(name, choices) is not None

    def at_sizes(
        self, name: str, choices: Iterable[Sizes], quiet: bool = False, serves: Test | None = None
    ) -> Sizes | None:
        """Probe at the first of `choices` that the model accepts, and return the sizes probed.

        Where the inputs' values and sizes are linked, these may be only near the choice. `serves`
        says whether such sizes will do.
        """
        allowed = filter(None, (nearest_allowed(self.signature, sizes) for sizes in choices))
        choices = [sizes for sizes in allowed if sizes not in self._rejected]
        if done := next((s for s in choices[:1] if s in self.probed()), None):
            return done
        return self._first_accepted(name, self._inputs_at(choices, serves), quiet)

    def at_edge(self, name: str, tensors: Tensors, excuse: str | None = None) -> bool:
        """Probe with values that may be far from the example's. Say whether the model takes them.

        With an `excuse` a difference is only noted, and the model may give NaN.
        """
        tensors, reference = self.bounded(tensors), self.judge.reference
        key = tuple((tensor.shape, hash(to_array(tensor).tobytes())) for tensor in tensors)
        if key not in self._accepted and not self.halted:
            first = None if excuse else self.judge.first
            outcome = reference.attempt(tensors, first, through=reference.guard())
            self._accepted[key] = isinstance(outcome, Outcome)
            if isinstance(outcome, Outcome):
                self._compare(name, tensors, replace(outcome, seconds=math.nan), excuse)
        return self._accepted.get(key, False)

    def probed(self, status: str | None = None) -> list[Sizes]:
        """The sizes of the probes with that status, or of all that the model accepted."""
        wanted = (status,) if status else (PASSED, FAILED)
        return [result.sizes for result in self.results if result.status in wanted]

    def latency_ms(self) -> dict[str, float]:
        """The best times at the example's sizes, if the files ran."""
        times = [pair for pair in self.seconds if not math.isnan(sum(pair))]
        if not times:
            return {}
        eager, deployed = map(min, zip(*times, strict=True))
        if gpus_in_use():  # where a probe is slowed by the test of its indices
            eager = self.judge.reference.run(self.example, is_valid=True).seconds
        return {"pytorch": 1000 * eager, "deployed": 1000 * deployed}

    def cost(self, sizes: Sizes) -> int:
        sizes = sizes if sizes == self.sizes else self._linked.sizes_near(sizes)
        inputs = (math.prod(spec.shape_at(sizes)) for spec in self.signature.inputs)
        try:
            return max(self.largest_value(sizes), *inputs, 1)
        except (ArithmeticError, ValueError):
            return 1

    def is_affordable(self, sizes: Sizes) -> bool:
        return self.cost(sizes) <= max(AFFORDABLE, 4 * self.cost(self.sizes))

    def fresh(self, tensors: Tensors, style: str, floats_only: bool = False) -> list[torch.Tensor]:
        return self.bounded(
            [
                tensor
                if floats_only and not tensor.is_floating_point()
                else other_values(tensor, example, style, self.generator)
                for tensor, example in zip(tensors, self.example, strict=True)
            ]
        )

    def bounded(self, tensors: Tensors) -> list[torch.Tensor]:
        """Move values into the ranges that the runner will enforce, and make the state real."""
        return self.plausible(within_ranges(self.signature, tensors, self.integer_bits))

    def _variants(self, usual: Callable[[], Tensors], style: str) -> Iterator[Tensors]:
        """New values throughout, and then only for the floats, as integers have more rules.

        `usual` makes the tensors anew, as they may be too large to keep during the probe.
        """
        yield self.fresh(usual(), style)
        if len({tensor.is_floating_point() for tensor in self.example}) > 1:
            yield self.fresh(usual(), style, floats_only=True)

    def _inputs_at(self, choices: Sequence[Sizes], serves: Test | None) -> Iterator[Tensors]:
        for sizes in choices:
            if sizes not in self._rejected and sizes not in self.probed():
                will_do = serves is None or serves(self._linked.sizes_near(sizes))
                if will_do and (linked := self._linked.inputs_near(sizes)):
                    yield self.fresh(linked, "near", floats_only=True)
                usual = functools.partial(resized, self.signature, self.example, sizes)
                yield from self._variants(usual, "near")
                yield self.bounded(usual())
                self._rejected.append(sizes)

    def _first_accepted(
        self, name: str, choices: Iterable[Tensors], quiet: bool = False
    ) -> Sizes | None:
        dropped = None
        for tensors in () if self.halted else choices:
            outcome = self.judge.reference.attempt(tensors, self.judge.first)
            if isinstance(outcome, Outcome):
                self._compare(name, tensors, outcome)
                return self.signature.sizes_of(tensors)
            dropped = dropped or (tensors, outcome)
        if dropped and not quiet:
            self._drop(name, *dropped)
        return None

    def _drop(self, name: str, tensors: Tensors, reason: str) -> None:
        sizes = self.signature.sizes_of(tensors)
        self.results.append(ProbeResult(name, sizes, DROPPED, detail=reason))

    def _compare(
        self,
        name: str,
        tensors: Tensors,
        expected: Outcome,
        excuse: str | None = None,
        is_given: bool = False,
    ) -> None:
        report_progress("Checking against the original model", len(self.results))
        sizes, crash = self.signature.sizes_of(tensors), None
        try:
            actual, seconds = self.run(tensors, max(self.judge.first.seconds, expected.seconds))
        except RuntimeFailed as error:
            verdict, crash = Verdict(problem=str(error)), error
        else:
            verdict = self.judge(tensors, expected, actual, measure_noise=not excuse)
            self.seconds += [(expected.seconds, seconds)] if sizes == self.sizes else []
        if verdict.problem and not excuse:
            reason = self.judge.reference.why_undefined(tensors)
            excuse = reason and f"{reason} in the original model"
            if excuse and is_given:  # the user's own input is never excused
                verdict.problem, excuse = f"{verdict.problem}, where {excuse}", None
        if verdict.problem and excuse:
            self.noted.setdefault(excuse, f"On {name}, {verdict.problem}, but {excuse}.")
            return
        self.verdicts.append(verdict)
        if verdict.problem:
            self.results.append(ProbeResult(name, sizes, FAILED, verdict.errors, verdict.problem))
            self.failures.append(
                Failure(name, sizes, tensors, expected, verdict.problem, bool(crash), is_given)
            )
            self.announce(self.failures[-1])
            is_fatal = is_given or sizes == self.sizes or (crash is not None and crash.fatal)
            self.halted = is_fatal or len(self.failures) >= 3
            return
        moved = ", ".join(verdict.excused)
        detail = moved and f"rounding or the order of ties moves {moved} as far"
        self.results.append(ProbeResult(name, sizes, PASSED, verdict.errors, detail))
        for watch in () if moved else self.watchers:
            watch(tensors)


def within_ranges(signature: Signature, tensors: Tensors, integer_bits: int) -> list[torch.Tensor]:
    """Clamp each input to its value range, and to what the backend's integers hold."""
    return [
        _clamped(tensor, signature.bounds(spec, integer_bits))
        for spec, tensor in zip(signature.inputs, tensors, strict=True)
    ]


def _clamped(tensor: torch.Tensor, bounds: ValueRange) -> torch.Tensor:
    low, high = bounds
    if low is None and high is None:
        return tensor
    if tensor.is_complex():
        return torch.view_as_complex(_clamped(torch.view_as_real(tensor), bounds))
    if tensor.is_floating_point():
        return tensor.double().nan_to_num().clamp(low, high).to(tensor.dtype)
    kind = torch.iinfo(tensor.dtype if is_integer(tensor.dtype) else torch.uint8)
    least = kind.min if low is None else max(math.ceil(low), kind.min)
    greatest = min(kind.max, 2**63 - 1, kind.max if high is None else math.floor(high))
    return tensor.long().clamp(least, greatest).to(tensor.dtype)
