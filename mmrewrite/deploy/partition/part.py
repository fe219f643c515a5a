"""A part of a model, as a model of its own.

It runs the whole model on blanks, puts its own inputs in at the start, and stops at the end.
What comes before the start is skipped, or is dead code to the exporter.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from mmrewrite.capture.structure import named_tensors, with_tensors
from mmrewrite.deploy.partition.calls import Invocation, Site, copied
from mmrewrite.deploy.partition.dependence import Dependence
from mmrewrite.deploy.partition.ports import Ports
from mmrewrite.deploy.partition.route import Outline, Route, Sample, Values, Walk
from mmrewrite.deploy.partition.survey import Call, Point
from mmrewrite.errors import ExportError

Rules = Callable[[nn.Module], contextlib.AbstractContextManager[nn.Module]]


@dataclass(frozen=True, eq=False)
class Recipe:
    """How a part gets to its start.

    `follows` maps (call, tensor's number, axis) of a blank to the (point, tensor's name, axis) of
    the part's input that has the same size. It is None if blanks keep the example's sizes.
    `rules` switches on the rules that hold the part's marks, if they aren't on.
    """

    route: Route
    ports: Ports
    before: Any  # the example's `Sample.before`
    skipping: bool
    follows: Mapping[tuple[Call | None, int, int], tuple[Point, str, int]] | None
    rules: Rules

    def __deepcopy__(self, memo: Any) -> Recipe:
        return self


class Part(nn.Module):
    def __init__(self, model: nn.Module, recipe: Recipe):
        super().__init__()
        self.model, self.recipe, self.training = model, recipe, False
        self.stops = _Stops(recipe.route.stops(recipe.skipping))
        self.originals = dict(model.named_modules())

    def forward(self, *values: Any) -> Any:
        return self.run(values)

    def run(self, values: tuple[Any, ...], dependence: Dependence | None = None) -> Any:
        """With `dependence`, refuse results that need more than the part's inputs."""
        recipe = self.recipe
        walk = _Replay(recipe, self.stops, recipe.ports.at_starts(copied(values)), dependence)
        with recipe.rules(self.model) as model:
            paths = {site.name for site, _ in self.stops if not site.is_mark}
            modules = {path: self._find(model, path) for path in paths}
            with dependence or contextlib.nullcontext(), walk.swap:
                walk.run(model, modules, *walk.blanks(None))
        return recipe.ports.result(walk.at_ends)

    def _find(self, model: nn.Module, path: str) -> nn.Module:
        """A module rule's replacement stands at the path, or may hold what stood there."""
        try:
            return model.get_submodule(path)
        except AttributeError:
            return self.originals.get(path, nn.Identity())


class _Stops(dict[tuple[Site, int], Call]):
    def __deepcopy__(self, memo: Any) -> _Stops:
        return self


class _Swap(TorchFunctionMode):
    """Hands each operation the part's input in place of the tensor that it stands for.

    Replacing a call's arguments would miss the other uses, such as a residual connection.
    """

    def __init__(self) -> None:
        self.pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self, value: Any) -> Any:
        return self.pairs[id(value)][1] if id(value) in self.pairs else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Replay(Walk):
    def __init__(
        self, recipe: Recipe, stops: Any, given: dict[Point, Values], dependence: Dependence | None
    ):
        super().__init__(recipe.route, stops)
        self.recipe, self.dependence, self.swap = recipe, dependence, _Swap()
        self.given = {point: dict(named_tensors(values)) for point, values in given.items()}

    def make(self, call: Call, invocation: Invocation) -> Any:
        if self.recipe.skipping and call in self.route.skippable:
            return self.blanks(call)
        args = map(self.swap, invocation.args)
        return invocation.function(*args, **invocation.kwargs)  # scripted code evades the mode

    def start(self, point: Point, values: Values) -> None:
        found = dict(named_tensors(values))
        for name, tensor in self.given[point].items():
            if name not in found:
                raise ExportError(f"{point.place} has no tensor {name} under this backend's rules.")
            self.swap.pairs[id(found[name])] = found[name], tensor
        if self.dependence:
            self.dependence.is_inside = True

    def blanks(self, call: Call | None) -> Any:
        template, outlines = self.recipe.before[call]
        return with_tensors(template, (self._blank(call, *pair) for pair in enumerate(outlines)))

    def _blank(self, call: Call | None, number: int, outline: Outline) -> torch.Tensor:
        follows, shape = self.recipe.follows, list(outline.shape)
        if follows is not None and outline.start:
            return self.given[outline.start[0]][outline.start[1]]
        for axis in range(len(shape)) if follows else ():
            if found := (follows or {}).get((call, number, axis)):
                shape[axis] = self.given[found[0]][found[1]].shape[found[2]]
        blank = torch.ones(shape, dtype=outline.dtype, device=outline.device)
        if self.dependence:
            self.dependence.add(blank, outline.name)
        return blank


def sizes_to_follow(
    samples: list[Sample],
) -> dict[tuple[Call | None, int, int], tuple[Point, str, int]]:
    """Pair each axis of a blank that varies with an axis of the part's inputs that varies alike."""
    inputs = {}
    for point in samples[0].at_starts:
        tensors = [dict(named_tensors(sample.at_starts[point])) for sample in samples]
        for name in tensors[0]:
            for axis, sizes in enumerate(
                zip(*(each[name].shape for each in tensors), strict=False)
            ):
                inputs[sizes] = point, name, axis
    follows = {}
    for call in samples[0].before:
        outlines = zip(
            *(sample.before.get(call, (None, []))[1] for sample in samples), strict=False
        )
        for number, same in enumerate(outlines):
            for axis, sizes in enumerate(zip(*(outline.shape for outline in same), strict=False)):
                if len(set(sizes)) > 1 and sizes in inputs:
                    follows[call, number, axis] = inputs[sizes]
    return follows
