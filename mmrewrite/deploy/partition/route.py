"""The way through a model from the start of a part to its end, and the values along it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from mmrewrite.capture.inputs import Inputs
from mmrewrite.capture.structure import named_tensors, tensors_in, with_tensors
from mmrewrite.deploy.partition.calls import Invocation, Site, copied, intercepting
from mmrewrite.deploy.partition.survey import Call, Point
from mmrewrite.errors import ExportError
from mmrewrite.torch_compat.tracing import allowing_early_exit, version_of

Values = dict[str, Any]  # what is at one point: arguments by name, or the result as "output"


class Arrived(BaseException):
    """Ends a run at the last point. It is no `Exception`, which the model's code might catch."""


@dataclass(frozen=True)
class Route:
    """`skippable` are the calls before the start, whose results a part is given or ignores."""

    starts: Sequence[Point]
    ends: Sequence[Point]
    calls: Sequence[Call]
    skippable: Sequence[Call]

    @classmethod
    def between(cls, starts: list[Point], ends: list[Point], calls: Sequence[Call]) -> Route:
        first, skippable = min(point.time for point in starts), list[Call]()
        given = {point.call for point in starts if point.place.side == "output"}
        for call in calls:
            if call.left is None or (skippable and call.entered < (skippable[-1].left or 0)):
                continue
            holds_a_point = any(call.entered < p.time < call.left for p in (*starts, *ends))
            if call.follows_inputs and not holds_a_point and (call.left < first or call in given):
                skippable.append(call)
        return cls(starts, ends, calls, skippable)

    def stops(self, skipping: bool) -> dict[tuple[Site, int], Call]:
        """Map the calls that matter by site and number, which skipping other calls may lower."""
        wanted = {*self.skippable, *(point.call for point in (*self.starts, *self.ends))}
        skipped, counts, stops = set(self.skippable if skipping else ()), Counter[Site](), {}
        hidden_until = -1
        for call in self.calls:
            if call.entered > hidden_until:
                if call in wanted:
                    stops[call.site, counts[call.site]] = call
                counts[call.site] += 1
                hidden_until = call.left or 0 if call in skipped else hidden_until
        return stops


class Walk:
    """One run along a route. Subclasses say what happens at a start and at a skippable call."""

    def __init__(self, route: Route, stops: Mapping[tuple[Site, int], Call]):
        self.route, self.stops, self.counts = route, stops, Counter[Site]()
        self.at_ends: dict[Point, Values] = {}
        self.ahead = {*route.starts, *route.ends}

    def run(
        self, model: nn.Module, modules: Mapping[str, nn.Module], args: Any, kwargs: Any
    ) -> None:
        with (
            allowing_early_exit(),
            contextlib.suppress(Arrived),
            intercepting(modules, self._handle),
        ):
            model(*args, **kwargs)
        if self.ahead:
            raise ExportError(
                f"The model doesn't come to {min(self.ahead, key=lambda point: point.time).place} "
                "on this input, or under the rules for this backend. Cut at another place, or "
                "disable the rule that replaces this one."
            )

    def _handle(self, invocation: Invocation) -> Any:
        site = invocation.site
        call = self.stops.get((site, self.counts[site]))
        self.counts[site] += 1
        if call is None:
            return invocation.run()
        if any(point.call is call and point.place.side == "input" for point in self.ahead):
            self._pass(call, "input", invocation.arguments())
        result = self.make(call, invocation)
        self._pass(call, "output", {"output": result})
        return result

    def _pass(self, call: Call, side: str, values: Values) -> None:
        here = {point for point in self.ahead if point.call is call and point.place.side == side}
        for point in here.intersection(self.route.starts):
            self.start(point, values)
        for point in here.intersection(self.route.ends):
            self.at_ends[point] = copied(values)
        self.ahead -= here
        if not self.ahead:
            raise Arrived

    def make(self, call: Call, invocation: Invocation) -> Any:
        raise NotImplementedError

    def start(self, point: Point, values: Values) -> None:
        raise NotImplementedError


class Outline(NamedTuple):
    """A tensor without its values. `start` says which of the part's inputs it goes on to be."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    start: tuple[Point, str] | None = None


@dataclass
class Sample:
    """What the original model had along a route.

    `before` has the result of each skippable call, and the model's inputs under None: the value
    with empty tensors in it, and a description of each real one.
    """

    at_starts: dict[Point, Values] = field(default_factory=dict)
    at_ends: dict[Point, Values] = field(default_factory=dict)
    before: dict[Call | None, tuple[Any, list[Outline]]] = field(default_factory=dict)
    is_random: bool = False


class _Recording(Walk):
    def __init__(self, route: Route):
        super().__init__(route, route.stops(skipping=False))
        self.sample = Sample(at_ends=self.at_ends)
        self._seen: list[tuple[torch.Tensor, int, list[Outline], int]] = []

    def note(self, call: Call | None, value: Any, names: Iterable[str]) -> None:
        outlines: list[Outline] = []
        for index, (name, tensor) in enumerate(zip(names, tensors_in(value), strict=True)):
            outlines.append(Outline(name, tuple(tensor.shape), tensor.dtype, tensor.device))
            self._seen.append((tensor, version_of(tensor), outlines, index))
        self.sample.before[call] = with_tensors(value, itertools.repeat(torch.empty(0))), outlines

    def make(self, call: Call, invocation: Invocation) -> Any:
        result = invocation.run()
        if call in self.route.skippable:
            index = f"[{call.index}]" if call.index else ""
            found = named_tensors(result, f"{call.site.name}{index}:output")
            self.note(call, result, (name for name, _ in found))
        return result

    def start(self, point: Point, values: Values) -> None:
        self.sample.at_starts[point] = copied(values)
        for name, tensor in named_tensors(values):
            for seen, version, outlines, index in self._seen:
                if seen is tensor and version == version_of(tensor):
                    outlines[index] = outlines[index]._replace(start=(point, name))


def take_sample(model: nn.Module, route: Route, inputs: Inputs) -> Sample:
    recording = _Recording(route)
    args, kwargs = copied((inputs.args, inputs.kwargs))
    arguments = Invocation(Site(""), None, model.forward, args, kwargs).arguments()
    recording.note(
        None, (args, kwargs), (f"the input {name}" for name, _ in named_tensors(arguments))
    )
    paths = {site.name for site, _ in recording.stops if not site.is_mark}
    generator = torch.get_rng_state()
    with torch.no_grad():
        recording.run(model, {path: model.get_submodule(path) for path in paths}, args, kwargs)
    return dataclasses.replace(
        recording.sample, is_random=not generator.equal(torch.get_rng_state())
    )
