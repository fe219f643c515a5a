"""Take the tensors out of nested values, or put others in their places."""

from __future__ import annotations

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.types import py_sym_types

from mmrewrite.runtime import structure
from mmrewrite.runtime.structure import Layout, constant, kind_of

Path = tuple[str, ...]

_NUMBERS = (*structure.NUMBERS, *py_sym_types)


def children(value: Any) -> dict[Any, Any] | None:
    """Return what a container or an object holds, in order. A symbolic number holds nothing."""
    return None if isinstance(value, py_sym_types) else structure.children(value)


class Flattener:
    """Collects the tensors of values, with their paths. In a result, numbers count as well."""

    def __init__(self, *, results: bool):
        self.results = results
        self.leaves: list[tuple[Path, Any]] = []
        self._open: set[int] = set()

    def add(self, value: Any, path: Path = (), attribute: bool = False) -> Layout:
        is_number = isinstance(value, _NUMBERS) and not attribute
        if torch.is_tensor(value) or (self.results and (is_number or type(value) is np.ndarray)):
            self.leaves.append((path, value))
            return {"tensor": len(self.leaves) - 1}
        items = children(value)
        if items is None or id(value) in self._open:
            return constant(None if isinstance(value, py_sym_types) or items else value)
        kind = kind_of(value)
        plain = kind == "record" and not dataclasses.is_dataclass(value)
        self._open.add(id(value))
        inner = {key: self.add(item, (*path, str(key)), plain) for key, item in items.items()}
        self._open.remove(id(value))
        if kind == "dict":
            layout: Layout = {kind: [[constant(key), item] for key, item in inner.items()]}
            is_plain = type(value).__module__ in ("builtins", "collections")
            return layout if is_plain else {**layout, "type": type(value).__name__}
        if kind in ("tuple", "list"):
            return {kind: list(inner.values())}
        return {kind: inner, "type": type(value).__name__}


def named_tensors(
    value: Any, path: str = "", _open: tuple[int, ...] = ()
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors in containers and objects, each with its dotted path after `path`."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif id(value) not in _open:
        for key, item in (children(value) or {}).items():
            inner = f"{path}.{key}" if path else str(key)
            yield from named_tensors(item, inner, (*_open, id(value)))


def tensors_in(value: Any) -> list[torch.Tensor]:
    """List the tensors in containers and objects, in the order that `with_tensors` takes."""
    return [tensor for _, tensor in named_tensors(value)]


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Copy `value`, keeping its classes, with `change(tensor)` in place of each tensor."""
    return with_tensors(value, map(change, tensors_in(value)))


def with_tensors(value: Any, tensors: Iterator[Any], _open: tuple[int, ...] = ()) -> Any:
    """Copy `value`, keeping its classes, with each tensor replaced by the next of `tensors`."""
    if torch.is_tensor(value):
        return next(tensors)
    items = None if id(value) in _open else children(value)
    if items is None:
        return value.copy() if isinstance(value, (np.ndarray, set)) else value
    inside = (*_open, id(value))
    return with_items(value, {key: with_tensors(x, tensors, inside) for key, x in items.items()})


def with_items(value: Any, new: dict[Any, Any]) -> Any:
    """Copy a container or an object, keeping its class, with `new` in place of its `children`."""
    if isinstance(value, tuple):
        make: Callable[..., Any] = getattr(value, "_make", type(value))
        return make(list(new.values()))
    try:
        result, items = copy.copy(value), children(value) or {}
        for key, item in new.items():
            if isinstance(value, (Mapping, list, collections.deque)):
                result[key] = item
                if (
                    getattr(result, "__dict__", {}).get(key, result) is items[key]
                ):  # and an attribute
                    vars(result)[key] = item
            else:
                object.__setattr__(result, key, item)
    except TypeError:  # a read-only mapping, or a handle that can't be copied
        return new if isinstance(value, Mapping) else value
    return result
