"""Check a file that carries state: over streams of calls, against the unwrapped model."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch

from mmrewrite.capture.signature import from_file, to_array
from mmrewrite.capture.sizes.resizing import resized
from mmrewrite.checking.judge import Judge
from mmrewrite.checking.probing import Failure, Prober
from mmrewrite.checking.randomness import random_outputs
from mmrewrite.checking.reference import Tensors
from mmrewrite.checking.results import PASSED, ProbeResult
from mmrewrite.checking.runtime_process import RuntimeFailed
from mmrewrite.checking.state.discovery import ModelWithState
from mmrewrite.checking.state.streams import EXAMPLE, Calls, Stream
from mmrewrite.errors import MismatchError
from mmrewrite.runtime.signature import Signature
from mmrewrite.runtime.state import counters_of, starting_state

STEPS = 4  # the first calls of a stream are probes of their own too, as is its last
FARTHEST = 2**14  # that a probe moves a counter to

_DIFFERS = (
    "The exported file is wrong on {name}: {problem}.\nStage: capture. Each call is right for the "
    "state that it is given, so small errors add up, or the model depends on more than the values "
    "in {{}}, such as on two of them sharing memory.{{}}\nGive each piece of state a tensor of "
    "its own. If it is errors that add up, keep that state in float64, or reset it now and then."
)


def with_example_state(
    state: ModelWithState, signature: Signature, given: Tensors, sizes: dict[str, int]
) -> list[torch.Tensor]:
    """Return the inputs `given`, and after them the example's state cut or repeated to `sizes`."""
    tail = replace(signature, inputs=signature.inputs[len(given) :])
    made = resized(tail, state.example, sizes)
    for number, slot in enumerate(state.layout.slots):
        if slot.counts:
            made[number] = torch.tensor(made[slot.counts[0]].shape[slot.counts[1]])
        elif not slot.shape:
            made[number] = state.example[number]
    return [*given, *made]


class StreamProbes:
    """Feeds the file its own state from the initial one on, as a runner does.

    With `skips_ahead`, a probe may move a counter on, to reach a branch that no stream does.
    """

    def __init__(self, state: ModelWithState, prober: Prober, skips_ahead: bool):
        self._state, self._prober = state, prober
        self._counters = state.counters if skips_ahead else ()
        self._initial = [to_array(tensor) for tensor in state.initial]
        self._count = len(prober.signature.given_inputs)
        self._started: set[object] = set()
        self._is_busy = False

    def plausible(self, tensors: Tensors) -> list[torch.Tensor]:
        """Replace made-up values of the state by ones that the model reached."""
        signature = self._prober.signature
        given = tensors[: self._count]
        made = with_example_state(self._state, signature, given, signature.sizes_of(tensors))
        for number in (self._count + counter for counter in self._counters):
            made[number] = tensors[number].clamp(max=FARTHEST).maximum(made[number])
        return made

    def run(self, prober: Prober) -> None:
        """Probe with each stream. One that fails is among `prober`'s failures, or else raises."""
        self._prober = prober
        for name, calls in self._state.streams.named.items():
            self._probe(name, calls, STEPS)

    def start_with(self, tensors: Tensors) -> None:
        """Repeat a probe's inputs as a stream's first calls, which the model may treat apart."""
        call = tensors[: self._count]
        key = tuple((tensor.shape, hash(to_array(tensor).tobytes())) for tensor in call)
        if not self._is_busy and key not in self._started:
            self._started.add(key)
            self._probe("a stream that starts with another probe's inputs", [call, call], 0)

    def _probe(self, name: str, calls: Calls, steps: int) -> None:
        if self._prober.halted or self._prober.failures:
            return
        self._is_busy = True
        try:
            self._compare(name, calls, steps)
        finally:
            self._is_busy = False

    def _compare(self, name: str, calls: Calls, steps: int) -> None:
        prober, signature = self._prober, self._prober.signature
        head = replace(signature, inputs=signature.given_inputs, conditions=())
        calls = [call for call in calls if head.allows(head.sizes_of(call))]
        stream = Stream(self._state.model, calls)
        fed, actual = self._play(stream.calls[: self._finite_calls(stream)])
        count = len(actual)
        if name == EXAMPLE and not fed and self._finite_calls(stream):
            unusable = "its ranges leave out the initial state"
            self._prober.failures.append(
                Failure(
                    name, prober.sizes, prober.example, prober.judge.first, unusable, True, True
                )
            )
        # At the end of a table, one last row broadcasts. The next call fails in the model too.
        if 0 < count == len(stream.calls) - 1 < len(calls) - 1:
            fed = fed[:count]
        if count < len(stream.calls):
            stream = Stream(self._state.model, stream.calls[:count])
        problem, errors = self._judge(stream, actual)
        numbers = range(len(fed))
        chosen = numbers if problem else {*numbers[:steps], *numbers[-1:][:steps], *numbers[count:]}
        for number in sorted(chosen):
            prober.at_made_inputs(f"call {number + 1} of {name}", fed[number])
            if prober.failures:
                return
        if problem and not stream.reference.why_undefined(stream.tensors):
            places = [place.name for place in self._state.layout.places]
            text = _DIFFERS.format(name=name, problem=problem.replace("{", "{{").replace("}", "}}"))
            raise MismatchError(self._state.refusal(places, text), stage="capture")
        if steps and count and not problem:
            sizes = signature.sizes_of(fed[count - 1])
            prober.results.append(ProbeResult(name, sizes, PASSED, errors, f"{count} calls"))

    def _finite_calls(self, stream: Stream) -> int:
        """Count the calls before the model overflows or gives NaN, unless the example does too."""

        def is_finite(outputs: Tensors) -> bool:
            return all(bool(output.isfinite().all()) for output in outputs)

        numbers = range(len(stream.calls) if is_finite(self._prober.judge.first.outputs) else 0)
        return next((n for n in numbers if not is_finite(stream.outputs_of(n))), len(stream.calls))

    def _play(self, calls: Calls) -> tuple[list[Tensors], list[Tensors]]:
        """Return the inputs and the outputs of each call. One that failed has no outputs."""
        prober, signature = self._prober, self._prober.signature
        specs, count = signature.inputs[self._count :], len(signature.given_outputs)
        fed: list[Tensors] = []
        actual: list[Tensors] = []
        first = starting_state(signature, self._initial, calls[0]) if calls else ()
        counters = counters_of(signature, prober.integer_bits)
        state: Tensors = [torch.tensor(array) for array in first]
        for call in calls:
            triples = zip(state, specs, self._state.example, strict=False)
            tensors = [*call, *(from_file(t, s.dtype).to(like.device) for t, s, like in triples)]
            if len(state) != len(specs) or not signature.allows(signature.sizes_of(tensors)):
                break
            if any(abs(int(state[n])) >= 2 ** (prober.integer_bits - 2) for n in counters):
                break  # as a runner does
            fed.append(tensors)
            try:
                outputs = prober.run(tensors, prober.judge.first.seconds)[0]
            except RuntimeFailed:
                break
            actual.append(outputs[:count])
            state = outputs[count:]
        return fed, actual

    def _judge(
        self, stream: Stream, actual: Sequence[Tensors]
    ) -> tuple[str | None, dict[str, float]]:
        """Judge all the calls as one, so that rounding is measured as it adds up over them."""
        single, expected = self._prober.judge, stream.outcome
        if expected is None or single.abstains:
            return None, {}
        outputs = [spec.name for spec in self._prober.signature.given_outputs]
        names = [f"{name} of call {n + 1}" for n in range(len(actual)) for name in outputs]
        random = random_outputs(stream.reference, stream.tensors, expected)
        judge = Judge(stream.reference, expected, names, single.tolerance, random)
        verdict = judge(stream.tensors, expected, list(itertools.chain(*actual)))
        errors = dict.fromkeys(outputs, 0.0)
        for name, output in zip(names, itertools.cycle(outputs)):
            errors[output] = max(errors[output], verdict.errors.get(name, 0.0))
        return verdict.problem, errors
