"""Run the file and the original on many inputs, and keep what each showed."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from mmrewrite.capture.resizing import resized
from mmrewrite.capture.signature import Signature, Sizes
from mmrewrite.checking.judge import Judge, Verdict
from mmrewrite.checking.reference import Outcome, Tensors
from mmrewrite.checking.results import DROPPED, FAILED, PASSED, ProbeResult
from mmrewrite.checking.runtime import RuntimeFailed
from mmrewrite.checking.values import other_values
from mmrewrite.core.progress import report_progress
from mmrewrite.internals.gpus import gpus_in_use

# A probe's largest tensor may have this many elements, or four times as many as the example's.
AFFORDABLE = 2**25
WAITING_BYTES = 2**26  # of inputs and expected outputs, beyond which probes wait no longer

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


@dataclass
class _Waiting:
    """A probe that PyTorch has run. `expected` is text if the model rejected it."""

    name: str
    sizes: Sizes
    tensors: Tensors
    expected: Outcome | str

    @property
    def nbytes(self) -> int:
        held = () if isinstance(self.expected, str) else (*self.tensors, *self.expected.outputs)
        return sum(tensor.numel() * tensor.element_size() for tensor in held)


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
        self.seconds: list[tuple[Sizes, float, float]] = []  # PyTorch's, then the file's
        self.halted = False
        self._rejected: list[Sizes] = []
        self._generator = torch.Generator().manual_seed(0)
        self._waiting: deque[_Waiting] = deque()
        self._may_wait = False

    @contextlib.contextmanager
    def pytorch_first(self) -> Iterator[None]:
        """Run this block's probes in PyTorch, and only on exit in the runtime.

        The runtime then needn't hold its weights while PyTorch holds activations. Until the exit,
        `failures` and `halted` may be behind.
        """
        self._may_wait = True
        yield
        self._may_wait = False
        self._catch_up()

    def at_values(self, name: str, *styles: str, sizes: Sizes | None = None) -> bool:
        """Probe in the first style that the model accepts, and say whether there was one."""
        sizes = sizes or self.sizes
        tensors = self.example
        if sizes != self.sizes:
            tensors = resized(self.signature, tensors, sizes)
        choices = ((sizes, t) for style in styles for t in self._variants(tensors, style))
        return self._first_accepted(name, choices) is not None

    def at_sizes(self, name: str, choices: Iterable[Sizes], quiet: bool = False) -> Sizes | None:
        """Probe at the first of `choices` that the model accepts, and return it."""
        choices = [sizes for sizes in choices if sizes not in self._rejected]
        if done := next((s for s in choices[:1] if s in self.probed()), None):
            return done
        return self._first_accepted(name, self._inputs_at(choices), quiet)

    def at_inputs(self, name: str, tensors: Tensors, expected: Outcome | None = None) -> None:
        outcome = expected or self.judge.reference.attempt(tensors)
        self._add(name, self.signature.sizes_of(tensors), tensors, outcome)

    def probed(self, status: str | None = None) -> list[Sizes]:
        """The sizes of the probes with that status, or of all that the model accepted."""
        if status:
            return [result.sizes for result in self.results if result.status == status]
        done = [result.sizes for result in self.results if result.status != DROPPED]
        return done + [each.sizes for each in self._waiting if isinstance(each.expected, Outcome)]

    def latency_ms(self, sizes: Sizes) -> dict[str, float]:
        """The best times of the probes at `sizes`, if the files ran there."""
        times = [pair for at, *pair in self.seconds if at == sizes and not math.isnan(pair[1])]
        if not times:
            return {}
        eager, deployed = map(min, zip(*times, strict=True))
        if gpus_in_use():  # where a probe is slowed by the test of its indices
            eager = self.judge.reference.run(self.example, is_valid=True).seconds
        return {"pytorch": 1000 * eager, "deployed": 1000 * deployed}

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
                self._add(name, sizes, tensors, outcome)
                return sizes
            dropped = dropped or (sizes, outcome)
        if dropped and not quiet:
            self._add(name, dropped[0], (), dropped[1])
        return None

    def _add(self, name: str, sizes: Sizes, tensors: Tensors, expected: Outcome | str) -> None:
        report_progress("Checking against the original model", len(self.probed()))
        if isinstance(expected, Outcome):
            expected = replace(expected, inputs=[])
        self._waiting.append(_Waiting(name, sizes, tensors, expected))
        if not self._may_wait or sum(each.nbytes for each in self._waiting) > WAITING_BYTES:
            self._may_wait = False
            self._catch_up()

    def _catch_up(self) -> None:
        while self._waiting:
            probe = self._waiting.popleft()
            if isinstance(probe.expected, str):
                self.results.append(
                    ProbeResult(probe.name, dict(probe.sizes), DROPPED, detail=probe.expected)
                )
            elif not self.halted:
                self._compare(probe.name, probe.sizes, probe.tensors, probe.expected)

    def _compare(self, name: str, sizes: Sizes, tensors: Tensors, expected: Outcome) -> None:
        crashed = False
        try:
            actual, seconds = self.run(tensors, expected.seconds)
        except RuntimeFailed as error:
            verdict, crashed, self.halted = Verdict(problem=str(error)), True, error.fatal
        else:
            verdict = self.judge(tensors, expected, actual)
            self.seconds.append((sizes, expected.seconds, seconds))
        excuse = f"rounding moves {', '.join(verdict.excused)} as far" if verdict.excused else ""
        status = FAILED if verdict.problem else PASSED
        self.results.append(
            ProbeResult(name, dict(sizes), status, verdict.errors, verdict.problem or excuse)
        )
        self.verdicts.append(verdict)
        if verdict.problem:
            self.failures.append(Failure(name, sizes, tensors, expected, verdict.problem, crashed))
            self.halted = self.halted or sizes == self.sizes or len(self.failures) >= 3
