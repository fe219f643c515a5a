"""Streams of consecutive calls: which to make, and running one through the model itself."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from mmrewrite.capture.flat_model import call_model
from mmrewrite.capture.inputs import Inputs
from mmrewrite.capture.signature import flatten_result
from mmrewrite.capture.sizes.resizing import resized
from mmrewrite.checking import sizes as choose
from mmrewrite.checking.edge_values import STYLES
from mmrewrite.checking.hazards import Runaway
from mmrewrite.checking.probing import within_ranges
from mmrewrite.checking.reference import Outcome, Reference, Tensors
from mmrewrite.checking.value_probes import styled
from mmrewrite.checking.values import other_values
from mmrewrite.comparison import compare_roughly
from mmrewrite.runtime.signature import Signature, Sizes
from mmrewrite.runtime.structure import Layout

SHORT, LEAST, LONGEST = 8, 40, 300  # calls
# The long stream stops short of `LONGEST` at this many operator calls or multiplications.
OPERATORS, PRODUCTS = 20_000, 10**10
TOLERANCE = 1e-5  # PyTorch is compared with itself here
EXAMPLE = "a stream at the example's sizes"

Calls = Sequence[Tensors]
Between = Callable[[nn.Module, int], None]  # gets the model, and the number of calls made so far


def agree(ours: Tensors, theirs: Tensors) -> bool:
    """Whether two runs in PyTorch gave the same outputs."""
    return len(ours) == len(theirs) and not any(
        compare_roughly(*pair, TOLERANCE).problem for pair in zip(ours, theirs, strict=True)
    )


class Stream:
    """Consecutive calls of the unwrapped model from its initial state, as far as it takes them.

    To `reference` that is one call on all the `tensors`, whose outputs are in `outcome`. Of each
    call, `layouts` has the structure of the result and `seconds` the time.
    """

    def __init__(self, model: Reference, calls: Calls, between: Between = lambda *_: None):
        self.tensors = [tensor for call in calls for tensor in call]
        self.layouts: list[Layout] = []
        self.seconds: list[float] = []
        self.reference = model.of_piece(self._player, Inputs(tuple(self.tensors)))
        self._example, self._calls, self._between = model.example, calls, between
        outcome = self.reference.attempt(self.tensors)
        self.outcome = outcome if isinstance(outcome, Outcome) else None
        self.calls = self._calls = calls[: len(self.layouts) if self.outcome else 0]
        self._between = lambda *_: None

    def outputs_of(self, number: int) -> Tensors:
        """Return the outputs of one call, or none if it wasn't made."""
        outputs = self.outcome.outputs if self.outcome else []
        count = len(outputs) // max(len(self.calls), 1)
        return outputs[number * count : (number + 1) * count]

    def _player(self, model: nn.Module) -> Callable[..., list[torch.Tensor]]:
        def play(*tensors: torch.Tensor) -> list[torch.Tensor]:
            rest, made = iter(tensors), list[tuple[Layout, float, Tensors]]()
            self._between(model, 0)
            with contextlib.suppress(Runaway):  # a cache has grown until calls take too long
                for call in self._calls:
                    start = time.perf_counter()
                    try:
                        result = call_model(model, self._example, [next(rest) for _ in call])
                    except Exception:
                        break
                    seconds, (layout, leaves) = time.perf_counter() - start, flatten_result(result)
                    made.append((layout, seconds, [t.clone() for _, t in leaves]))  # of a buffer
                    self._between(model, len(made))
            self.layouts, self.seconds = [each[0] for each in made], [each[1] for each in made]
            return [tensor for *_, outputs in made for tensor in outputs]

        return play


@dataclass(frozen=True)
class Streams:
    """Streams by name. The `held` axes, as a batch often is, keep their size throughout one.

    `starts` are calls of many sizes and values, each of which the model takes as its first.
    """

    named: Mapping[str, Calls]
    starts: Calls
    held: frozenset[str]


class StreamMaker:
    """Makes streams like the example. `signature` and `reference` know of no state."""

    def __init__(self, reference: Reference, signature: Signature, example: Tensors, bits: int):
        self.reference, self.signature, self.example = reference, signature, example
        self.sizes, self._bits = signature.sizes_of(example), bits
        self._generator, self._chooser = torch.Generator().manual_seed(1), random.Random(1)
        self._first = reference.run(example)

    def make(self, given: Mapping[str, Tensors], has_branches: bool) -> Streams:
        """`given` are the user's further inputs, by name. `has_branches` is the backend's."""
        held = frozenset(name for name in self.sizes if self._is_held(name, has_branches))
        fixed = {name: self.sizes[name] for name in held}
        usual = [self.example, *(call for _ in range(3) for call in self._at(self.sizes))]
        varied = [call for sizes in self._sizes(fixed) for call in self._at(sizes)]
        edges, work = list(self._edges()), self.reference.workload
        affordable = min(OPERATORS // max(work.calls, 1), PRODUCTS // max(work.products, 1))
        named: dict[str, Calls] = {
            EXAMPLE: (usual * LEAST)[:LEAST],
            "a long stream": self._drawn(usual + varied, min(max(affordable, LEAST), LONGEST)),
            "a stream of edge values": [c for edge in edges for c in (edge, self.example)],
        }
        starts = [*usual, *varied, *edges, *given.values()]
        if varied:
            named["a stream of the smallest calls"] = [min(varied, key=_elements)] * 2 * SHORT
        for other in self._other_held_sizes(fixed):
            calls = [call for sizes in list(self._sizes(other))[:4] for call in self._at(sizes)]
            named[f"a stream with {choose.describe(other)}"] = self._drawn(calls, 2 * SHORT)
            starts += calls
        for name, call in given.items():
            sizes = self.signature.sizes_of(call)
            mixes = all(sizes[axis] == size for axis, size in fixed.items())
            named[f"a stream of {name}"] = [call, call, self.example if mixes else call] * 2
        return Streams({name: calls for name, calls in named.items() if calls}, starts, held)

    def _is_held(self, name: str, has_branches: bool) -> bool:
        """Whether the model gets further at either of two sizes than at one after the other.

        Without branches, a file can't follow a model that starts over at a new size either.
        """
        axis, size = self.signature.axes[name], self.sizes[name]
        choices = [self.sizes, *choose.alone(axis, self.sizes, upwards=True)]
        choices += reversed(choose.alone(axis, self.sizes, upwards=False))
        choices.sort(key=lambda sizes: sizes[name] < 2)  # a size of 1 broadcasts
        calls = (call for sizes in choices for call in self._at(sizes))
        one, other = next(calls, None), next(calls, None)
        if one is None or other is None or not size:
            return False
        mixed = Stream(self.reference, [one] * 2 + [other] * (SHORT - 2))
        if len(mixed.calls) == SHORT and has_branches:
            return False
        first, second = (Stream(self.reference, [call] * SHORT) for call in (one, other))
        if len(mixed.calls) < SHORT:
            return len(mixed.calls) < min(len(first.calls), len(second.calls))
        start = second.outputs_of(0)
        return agree(start, mixed.outputs_of(2)) and not agree(start, second.outputs_of(2))

    def _sizes(self, fixed: Sizes) -> Iterator[Sizes]:
        """Yield distinct sizes that differ in the axes which aren't `fixed`."""
        free = {name: axis for name, axis in self.signature.axes.items() if name not in fixed}
        start = {name: self.sizes[name] for name in free}
        choices = [start, *(sizes for _, some in choose.together(free, start) for sizes in some)]
        choices += list(choose.scattered(free, start))[:4]
        for axis in free.values():
            choices += choose.alone(axis, start, upwards=False)[:5]
            choices += choose.alone(axis, start, upwards=True)[::5]
        distinct = {choose.describe(sizes): {**sizes, **fixed} for sizes in choices}
        return filter(self.signature.allows, distinct.values())

    def _other_held_sizes(self, fixed: Sizes) -> list[Sizes]:
        axes = {name: self.signature.axes[name] for name in fixed}
        choices = [some[0] for _, some in choose.together(axes, fixed)]
        for axis in axes.values():
            larger = choose.alone(axis, fixed, upwards=True)
            choices += [s for s in larger if self._at({**self.sizes, **s})][:1]
        return list({choose.describe(s): s for s in choices if s != fixed}.values())

    def _at(self, sizes: Sizes) -> Calls:
        """Return a call at these sizes, on new values if it can be; or none, if it is rejected."""
        tensors = resized(self.signature, self.example, sizes)
        pairs = zip(tensors, self.example, strict=True)
        fresh = [other_values(*pair, "near", self._generator) for pair in pairs]
        return self._accepted(fresh) or self._accepted(tensors)

    def _edges(self) -> Iterator[Tensors]:
        usual = self.example
        for style in ("faint", "low", "high", "wide"):
            yield from self._accepted([other_values(x, x, style, self._generator) for x in usual])
        for edge in STYLES:
            for _, tensors in styled(edge, usual, usual, range(len(usual)), self._generator, False):
                yield from self._accepted(tensors)

    def _accepted(self, tensors: Tensors) -> Calls:
        tensors, reference = within_ranges(self.signature, tensors, self._bits), self.reference
        outcome = reference.attempt(tensors, self._first, through=reference.guard())
        return [tensors] if isinstance(outcome, Outcome) else []

    def _drawn(self, calls: Calls, count: int) -> Calls:
        """Each call comes up, and often twice, as a model may start over at a new size."""
        drawn: list[Tensors] = []
        while calls and len(drawn) < count:
            for call in self._chooser.sample(calls, len(calls)):
                drawn += [call] * self._chooser.choice((1, 1, 2))
        return drawn[:count]


def _elements(call: Tensors) -> int:
    return sum(map(torch.numel, call))
