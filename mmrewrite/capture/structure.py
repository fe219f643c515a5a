"""Take nested values apart into tensors, and put them together again.

A layout is JSON, so that a deployment can rebuild its outputs without the model's classes:

    {"tensor": 0}                       the first tensor
    {"constant": 3}                     a fixed value; {"repr": "..."} for one that JSON can't hold
    {"tuple": [...]}, {"list": [...]}
    {"dict": [[key, layout], ...]}      each key is a constant's layout
    {"record": {field: layout}, "type": "Name"}, and "namedtuple" likewise
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import enum
import hashlib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.types import py_sym_types

Layout = dict[str, Any]
Path = tuple[str, ...]

_NUMBERS = (bool, int, float, complex, np.number, np.bool_, *py_sym_types)
_ATOMS = (str, bytes, enum.Enum, torch.dtype, torch.device, ModuleType, np.ndarray, *_NUMBERS)


class Record(SimpleNamespace):
    """Stands in for a dataclass or another object, with the same fields."""


class Fields(dict[Any, Any]):
    """Stands in for a dict subclass, whose items can also be read by attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no field {name!r}; there are {list(self)}.")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if type(key) is not int:
            raise KeyError(key)
        return list(self.values())[key]


def children(value: Any) -> dict[Any, Any] | None:
    """Return what a container or an object holds, in order, or None if `value` is neither."""
    if isinstance(value, (torch.Tensor, type, *_ATOMS)):
        return None
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, (list, tuple, collections.deque)):
        return dict(zip(_field_names(value) or range(len(value)), value, strict=False))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if callable(value):
        return None
    slots = [name for kind in type(value).__mro__ for name in _slots(kind) if hasattr(value, name)]
    if not slots and not hasattr(value, "__dict__"):
        return None
    return {**{name: getattr(value, name) for name in slots}, **getattr(value, "__dict__", {})}


def _slots(kind: type) -> list[str]:
    """The attributes that a class's own `__slots__` make. Python mangles the private ones."""
    given = vars(kind).get("__slots__", ())
    prefix = f"_{kind.__name__.lstrip('_')}"
    return [
        prefix + name if name.startswith("__") and not name.endswith("__") else name
        for name in ([given] if isinstance(given, str) else given)
        if name not in ("__dict__", "__weakref__")
    ]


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
        kind = _kind_of(value)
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


def _kind_of(value: Any) -> str:
    if isinstance(value, Mapping):
        return "dict"
    if isinstance(value, tuple):
        return "namedtuple" if _field_names(value) else "tuple"
    return "list" if isinstance(value, (list, collections.deque)) else "record"


def _field_names(value: Any) -> Sequence[str]:
    """The fields of a named tuple, such as the one that `torch.topk` returns."""
    return getattr(value, "_fields", None) or getattr(value, "__match_args__", ())


def constant(value: Any) -> Layout:
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or type(value) in (bool, int, str):
        return {"constant": value}
    if type(value) is float and math.isfinite(value):
        return {"constant": value}
    if isinstance(value, np.ndarray):
        digest = hashlib.sha256(value.tobytes()).hexdigest()[:16]
        return {"repr": f"array({value.dtype}, {value.shape}, {digest})"}
    text = repr(sorted(value, key=repr) if isinstance(value, (set, frozenset)) else value)
    return {"repr": re.sub(r" at 0x[0-9a-f]+", "", text)}


def rebuild(layout: Layout, tensors: Sequence[Any]) -> Any:
    """Put tensors into a layout. Objects become plain records, and no class is imported."""
    if "tensor" in layout:
        return tensors[layout["tensor"]]
    if "tuple" in layout or "list" in layout:
        items = [rebuild(item, tensors) for item in parts(layout).values()]
        return tuple(items) if "tuple" in layout else items
    if "constant" in layout or "repr" in layout:
        return value_of(layout)
    fields = {key: rebuild(item, tensors) for key, item in parts(layout).items()}
    if "dict" in layout:
        return Fields(fields) if "type" in layout else fields
    if "record" in layout:
        return Record(**fields)
    return collections.namedtuple("Record", fields, rename=True)(*fields.values())  # type: ignore[misc]


def value_of(layout: Layout) -> Any:
    """The value of a constant's layout. What JSON couldn't hold stays text, but for a dtype."""
    if "constant" in layout:
        return layout["constant"]
    text = layout["repr"]
    if text in ("inf", "-inf", "nan"):
        return float(text)
    dtype = vars(torch).get(text.removeprefix("torch.")) if text.startswith("torch.") else None
    return dtype if isinstance(dtype, torch.dtype) else text


def parts(layout: Layout) -> dict[Any, Layout]:
    """The layouts inside a container's layout, by key."""
    if "dict" in layout:
        return {value_of(key): item for key, item in layout["dict"]}
    inner = next(
        layout[kind] for kind in ("tuple", "list", "record", "namedtuple") if kind in layout
    )
    return dict(inner if isinstance(inner, dict) else enumerate(inner))


def with_tensors(value: Any, tensors: Iterator[Any], _open: tuple[int, ...] = ()) -> Any:
    """Copy `value`, keeping its classes, with each tensor replaced by the next of `tensors`."""
    if torch.is_tensor(value):
        return next(tensors)
    items = None if id(value) in _open else children(value)
    if items is None:
        return value.copy() if isinstance(value, (np.ndarray, set)) else value
    new = {key: with_tensors(item, tensors, (*_open, id(value))) for key, item in items.items()}
    if isinstance(value, tuple):
        make: Callable[..., Any] = getattr(value, "_make", type(value))
        return make(list(new.values()))
    try:
        result = copy.copy(value)
        for key, item in new.items():
            if isinstance(value, (Mapping, list, collections.deque)):
                result[key] = item
            else:
                object.__setattr__(result, key, item)
    except TypeError:  # a read-only mapping, or a handle that can't be copied
        return new if isinstance(value, Mapping) else value
    return result
