"""Run the file and the original on many inputs, and keep what each showed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from mmrewrite.capture.resizing import resized
from mmrewrite.capture.signature import Signature, Sizes
from mmrewrite.checking.judge import Judge, Verdict
from mmrewrite.checking.reference import Outcome, Tensors
from mmrewrite.checking.results import DROPPED, FAILED, PASSED, ProbeResult
from mmrewrite.checking.runtime import RuntimeFailed
from mmrewrite.checking.values import other_values
from mmrewrite.core.progress import report_progress

# A probe's largest tensor may have this many elements, or four times as many as the example's.
AFFORDABLE = 2**25

Run = Callable[[Tensors, float], tuple[list[torch.Tensor], float]]


@dataclass
class Failure:
    """A probe on which the file is wrong, or, if `crashed`, gives no result."""

    name: str
    sizes: Sizes
    tensors: Tensors
    expected: Outcome
    problem: str
    crashed: bool = False


class Prober:
    def __init__(
        self,
        signature: Signature,
        example: Tensors,
        first: Outcome,
        judge: Judge,
        run: Run,
        largest_value: Callable[[Sizes], int],
    ):
        self.signature, self.example, self.first = signature, example, first
        self.judge, self.run, self._largest_value = judge, run, largest_value
        self.sizes = signature.sizes_of(example)
        self.results: list[ProbeResult] = []
        self.verdicts: list[Verdict] = []
        self.failures: list[Failure] = []
        self.seconds: list[tuple[float, float]] = []  # PyTorch's and the file's, on the example
        self.halted = False
        self._rejected: list[Sizes] = []
        self._generator = torch.Generator().manual_seed(0)

    def at_values(self, name: str, *styles: str) -> bool:
        """Probe in the first style that the model accepts, and say whether there was one."""
        choices = ((self.sizes, t) for style in styles for t in self._variants(self.example, style))
        return self._first_accepted(name, choices) is not None

    def at_sizes(self, name: str, choices: Iterable[Sizes], quiet: bool = False) -> Sizes | None:
        """Probe at the first of `choices` that the model accepts, and return it."""
        choices = [sizes for sizes in choices if sizes not in self._rejected]
        if done := next((s for s in choices[:1] if s in self.probed()), None):
            return done
        return self._first_accepted(name, self._inputs_at(choices), quiet)

    def at_inputs(self, name: str, tensors: Tensors, expected: Outcome | None = None) -> None:
        sizes = self.signature.sizes_of(tensors)
        outcome = expected or self.judge.reference.attempt(tensors)
        if isinstance(outcome, str):
            self.results.append(ProbeResult(name, sizes, DROPPED, detail=outcome))
        elif not self.halted:
            self._compare(name, sizes, tensors, outcome)

    def probed(self, status: str | None = None) -> list[Sizes]:
        return [
            r.sizes for r in self.results if r.status in ((status,) if status else (PASSED, FAILED))
        ]

    def cost(self, sizes: Sizes) -> int:
        inputs = (math.prod(spec.shape_at(sizes)) for spec in self.signature.inputs)
        try:
            return max(self._largest_value(sizes), *inputs, 1)
        except (ArithmeticError, ValueError):
            return 1

    def is_affordable(self, sizes: Sizes) -> bool:
        return self.cost(sizes) <= max(AFFORDABLE, 4 * self.cost(self.sizes))

    def fresh(self, tensors: Tensors, style: str, floats_only: bool = False) -> list[torch.Tensor]:
        return [
            tensor
            if floats_only and not tensor.is_floating_point()
            else other_values(tensor, example, style, self._generator)
            for tensor, example in zip(tensors, self.example, strict=True)
        ]

    def _variants(self, tensors: Tensors, style: str) -> Iterator[Tensors]:
        """New values throughout, and then only for the floats, as integers have more rules."""
        yield self.fresh(tensors, style)
        if len({tensor.is_floating_point() for tensor in tensors}) > 1:
            yield self.fresh(tensors, style, floats_only=True)

    def _inputs_at(self, choices: Sequence[Sizes]) -> Iterator[tuple[Sizes, Tensors]]:
        for sizes in choices:
            if sizes not in self._rejected and sizes not in self.probed():
                tensors = resized(self.signature, self.example, sizes)
                yield from ((sizes, variant) for variant in self._variants(tensors, "near"))
                yield sizes, tensors
                self._rejected.append(sizes)

    def _first_accepted(
        self, name: str, choices: Iterable[tuple[Sizes, Tensors]], quiet: bool = False
    ) -> Sizes | None:
        dropped = None
        for sizes, tensors in () if self.halted else choices:
            outcome = self.judge.reference.attempt(tensors, self.first)
            if isinstance(outcome, Outcome):
                self._compare(name, sizes, tensors, outcome)
                return sizes
            dropped = dropped or ProbeResult(name, dict(sizes), DROPPED, detail=outcome)
        if dropped and not quiet:
            self.results.append(dropped)
        return None

    def _compare(self, name: str, sizes: Sizes, tensors: Tensors, expected: Outcome) -> None:
        report_progress("Checking against the original model", len(self.verdicts))
        crashed = False
        try:
            actual, seconds = self.run(tensors, expected.seconds)
        except RuntimeFailed as error:
            verdict, crashed, self.halted = Verdict(problem=str(error)), True, error.fatal
        else:
            verdict = self.judge(tensors, expected, actual)
            if sizes == self.sizes:
                self.seconds.append((expected.seconds, seconds))
        excuse = f"rounding moves {', '.join(verdict.excused)} as far" if verdict.excused else ""
        status = FAILED if verdict.problem else PASSED
        self.results.append(
            ProbeResult(name, dict(sizes), status, verdict.errors, verdict.problem or excuse)
        )
        self.verdicts.append(verdict)
        if verdict.problem:
            self.failures.append(Failure(name, sizes, tensors, expected, verdict.problem, crashed))
            self.halted = self.halted or sizes == self.sizes or len(self.failures) >= 3
