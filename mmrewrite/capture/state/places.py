"""Read and write the places where a model keeps state, and take their values apart."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from mmrewrite.capture.control_flow.runtime.conditions import is_flag
from mmrewrite.capture.structure import children, with_items
from mmrewrite.rewriters.module_state import ABSENT, WHOLE, Snapshot, join, refill, store
from mmrewrite.runtime.structure import constant

_DEEPEST = 8
_KINDS = (
    (bool, (bool, np.bool_, torch.SymBool)),
    (int, (numbers.Integral, torch.SymInt)),
    (float, (numbers.Real, torch.SymFloat)),
)
# Hooks and submodules, and the list in which a recurrent layer repeats its weights.
_MACHINERY = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}


class Place(NamedTuple):
    """An attribute, variable or item, by its container's path. A list or set is one `WHOLE`."""

    path: str
    key: Any

    @property
    def name(self) -> str:
        return join(self.path, self.key)


Values = Mapping[Place, Any]  # `ABSENT` for an attribute that isn't there


class Memory:
    """The places of a model, from the moment at which this is made.

    A module rule may have moved a module to another path. `earlier` finds its places all the same.
    """

    def __init__(self, model: nn.Module, earlier: Memory | None = None):
        self.snapshot = Snapshot(model, everything=True)
        self._containers: dict[str, list[Any]] = {}
        for path, container, _ in self.snapshot.containers:
            self._containers.setdefault(path, []).append(container)
        self._paths = {id(container): path for path, container, _ in self.snapshot.containers}
        self._earlier = earlier

    def read(self, places: Collection[Place]) -> dict[Place, Any]:
        """Return what the places hold, in containers of its own."""
        found = {}
        for place in places:
            container = self._container(place)
            value = container if place.key is WHOLE else container.get(place.key, ABSENT)
            found[place] = mapped(value, place.name, lambda _, leaf: leaf)
        return found

    def write(self, values: Values) -> None:
        for place, value in values.items():
            if place.key is WHOLE:
                refill(self._container(place), value)
            else:
                store(self._container(place), place.key, value)

    def changed(self, written: Collection[torch.Tensor] = ()) -> list[Place]:
        """Return the places that hold other objects now, or one of the `written` tensors."""
        places = [Place(*each) for each in self.snapshot.changed()]
        for path, _, before in self.snapshot.containers if written else ():
            if not isinstance(before, tuple):
                items = before.items() if isinstance(before, dict) else [(WHOLE, tuple(before))]
                places += [Place(path, key) for key, item in items if _holds(item, written)]
        return [place for place in places if _MACHINERY.isdisjoint(place.name.split("."))]

    def names(self, place: Place) -> list[str]:
        """Return the place's name, and the one that it has now if it was moved."""
        container = self._container(place)
        path = self._paths.get(id(container), place.path)
        return [place.name, join(path, place.key)]

    def place_of(self, name: str) -> Place:
        """Return the place that has this name, or whose value holds that path."""
        splits = [(name[:n], name[n + 1 :]) for n, letter in enumerate(name) if letter == "."]
        for path, key in reversed([("", name), *splits]):
            tables = [each for each in self._containers.get(path, ()) if isinstance(each, Mapping)]
            if keys := [k for table in tables for k in table if str(k) == key]:
                return Place(path, keys[0])
        path, _, key = name.rpartition(".")
        is_table = any(isinstance(each, Mapping) for each in self._containers.get(path, ()))
        return Place(path, key) if is_table else self.place_of(path)

    def order(self, place: Place) -> tuple[int, str]:
        """A key that sorts places as the model has their containers."""
        return list(self._containers).index(place.path), place.name

    def _container(self, place: Place) -> Any:
        """A module has three tables at one path: of attributes, of parameters and of buffers."""
        memories = (self, self._earlier or self)
        found = [each for memory in memories for each in memory._containers.get(place.path, ())]
        if place.key is WHOLE:
            return next(each for each in found if not isinstance(each, Mapping))
        tables = [each for each in found if isinstance(each, Mapping)]
        return next((each for each in tables if place.key in each), tables[0])


def _holds(value: object, tensors: Collection[torch.Tensor]) -> bool:
    if isinstance(value, tuple):
        return any(_holds(item, tensors) for item in value)
    return isinstance(value, torch.Tensor) and value in tensors


def is_within(name: str, outer: str) -> bool:
    """Whether a dotted path is `outer`, or leads through it."""
    return f"{name}.".startswith(f"{outer}.")


def mapped(value: Any, path: str, change: Callable[[str, Any], Any], depth: int = 0) -> Any:
    """Copy `value`, keeping its classes, with `change(path, leaf)` in the place of each leaf."""
    items = children(value) if depth < _DEEPEST else None
    if items is None:
        return change(path, value.copy() if isinstance(value, (set, np.ndarray)) else value)
    new = {key: mapped(item, f"{path}.{key}", change, depth + 1) for key, item in items.items()}
    return with_items(value, new)


def map_values(values: Values, change: Callable[[str, Any], Any]) -> dict[Place, Any]:
    """Apply `mapped` to the value of each place."""
    return {place: mapped(value, place.name, change) for place, value in values.items()}


def leaves_of(values: Values) -> dict[str, Any]:
    """Return the tensors, numbers and other plain values, by path. An empty container is one."""
    found: dict[str, Any] = {}

    def add(path: str, value: Any, depth: int) -> None:
        items = children(value) if depth < _DEEPEST else None
        for key, item in (items or {}).items():
            add(f"{path}.{key}", item, depth + 1)
        if not items:
            found[path] = value

    for place, value in values.items():
        add(place.name, value, 0)
    return found


def kind_of(value: object) -> type | None:
    """Return bool, int or float for a plain or symbolic number, and otherwise None."""
    if is_flag(value) or isinstance(value, enum.Enum):
        return bool if is_flag(value) else None
    return next((kind for kind, types in _KINDS if isinstance(value, types)), None)


def form_of(leaf: Any) -> Hashable:
    """Return what two leaves must have in common for one graph to serve both."""
    if kind := kind_of(leaf):
        return bool if kind is bool else float
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.dim()
    return id(leaf) if callable(leaf) else str(constant(leaf))
