"""Run a model once, and list the calls at which it can be cut."""

from __future__ import annotations

import difflib
import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from mmrewrite.capture.inputs import Inputs
from mmrewrite.capture.structure import named_tensors, tensors_in
from mmrewrite.deploy.partition.calls import (
    Invocation,
    Site,
    copied,
    intercepting,
)
from mmrewrite.deploy.partition.config import Place
from mmrewrite.deploy.partition.dependence import Dependence
from mmrewrite.errors import ConfigError, summarize
from mmrewrite.graph.marks import Mark
from mmrewrite.graph.tracing.callers import model_frames
from mmrewrite.torch_compat.tracing import unobserved


@dataclass(eq=False)
class Call:
    """The `index`th call of a site. `entered` and `left` are places in one order of events."""

    site: Site
    index: int
    mark: Mark | None
    kind: str
    depth: int
    entered: int
    left: int | None = None
    inputs: dict[str, str] = field(default_factory=dict)  # each tensor's dtype and shape
    outputs: dict[str, str] = field(default_factory=dict)
    follows_inputs: bool = False  # every tensor that it returns is computed from the model's inputs
    callers: frozenset[tuple[str, str]] = frozenset()  # a mark's, by module and qualified name


class Point(NamedTuple):
    call: Call
    place: Place

    @property
    def time(self) -> int:
        return self.call.entered if self.place.side == "input" else self.call.left or 0


class UnknownPlace(ConfigError):
    pass


class Survey:
    """If the model fails, `error` says how, and the calls until then can still be cut at."""

    def __init__(self, model: nn.Module, example: Inputs):
        self.model, self.calls = model, list[Call]()
        self.result: Any = None
        self.error: Exception | None = None
        self._clock, self._counts, self._depth = itertools.count(), Counter[Site](), 0
        self._dependence = Dependence()
        args, kwargs = copied((example.args, example.kwargs))
        for tensor in tensors_in((args, kwargs)):
            self._dependence.add(tensor, "an input")
        modules = dict(model.named_modules())
        self._kinds = {path: type(module).__name__ for path, module in modules.items()}
        try:
            with torch.no_grad(), intercepting(modules, self._handle), self._dependence:
                self.result = model(*args, **kwargs)
        except Exception as error:
            self.error = error

    def _handle(self, invocation: Invocation) -> Any:
        site, mark = invocation.site, invocation.mark
        kind = "mark" if mark else self._kinds[site.name]
        call = Call(site, self._counts[site], mark, kind, self._depth, next(self._clock))
        self.calls.append(call)
        self._counts[site] += 1
        call.inputs = _outline(invocation.arguments())
        if mark:
            frames = (
                (f.f_globals.get("__name__", ""), f.f_code.co_qualname) for f in model_frames()
            )
            function = invocation.function
            call.callers = frozenset([(function.__module__, function.__qualname__), *frames])
        self._depth += 1
        exits = self._dependence.exits
        try:
            result = invocation.run()
        finally:
            self._depth -= 1
        call.left, call.outputs = next(self._clock), _outline({"output": result})
        for tensor in tensors_in(result) if self._dependence.exits > exits else ():
            self._dependence.add(tensor, "an input")
        origins = [self._dependence.origin_of(tensor) for tensor in tensors_in(result)]
        call.follows_inputs = bool(origins) and all(origins)
        return result

    def find(self, place: Place, where: str) -> Point:
        """A mark goes before a submodule of the same name."""
        sites = Site(place.name, True), Site(self._first_path(place.name))
        calls = next(filter(None, ([c for c in self.calls if c.site == s] for s in sites)), [])
        if place.index < len(calls) and (place.side == "input" or calls[place.index].left):
            call = calls[place.index]
            if not (call.inputs if place.side == "input" else call.outputs):
                raise ConfigError(f"{where} is {place}, where there is no tensor. Choose another.")
            return Point(call, place)
        if self.error is not None:
            raise UnknownPlace(
                f"{where} is {place}, and on the example the model fails before it gets there "
                f"({summarize(self.error)})."
            ) from self.error
        if calls:
            raise UnknownPlace(
                f"{where} is {place}, and the calls of {place.name} on the example are numbered "
                f"from 0 to {len(calls) - 1}."
            )
        raise UnknownPlace(
            f"{where} names {place.name!r}, which is no mark or submodule that the model calls."
            f"{self.nearest(place.name)} `mmrewrite graph` lists them all."
        )

    def _first_path(self, path: str) -> str:
        """A submodule that stands in several places is listed under the first."""
        module = dict(self.model.named_modules(remove_duplicate=False)).get(path)
        return next((name for name, item in self.model.named_modules() if item is module), path)

    def nearest(self, name: str) -> str:
        known = list(dict.fromkeys(call.site.name for call in self.calls if call.site.name))
        related = [
            item for item in known if item.startswith(f"{name}.") or item.endswith(f".{name}")
        ]
        near = [*sorted(related, key=len), *difflib.get_close_matches(name, known, 3, 0.5)]
        shown = list(dict.fromkeys(near))[:3]
        return f" The nearest are {', '.join(map(repr, shown))}." if shown else ""


def _outline(values: dict[str, Any]) -> dict[str, str]:
    with unobserved():
        return {
            name: f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
            for name, tensor in named_tensors(values)
        }
