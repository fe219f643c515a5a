"""Layouts: where the tensors are in a nested value, such as a model's arguments or its result.

A layout is JSON, so that a deployment can rebuild its outputs without the model's classes:

    {"tensor": 0}                       the first tensor
    {"constant": 3}                     a fixed value; {"repr": "..."} for one that JSON can't hold
    {"tuple": [...]}, {"list": [...]}
    {"dict": [[key, layout], ...]}      each key is a constant's layout
    {"record": {field: layout}, "type": "Name"}, and "namedtuple" likewise
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import hashlib
import math
import re
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

Layout = dict[str, Any]

NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_ATOMS = (type, str, bytes, enum.Enum, ModuleType, *NUMBERS)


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


def is_array(value: Any) -> bool:
    """Say whether `value` is a NumPy array, or a tensor of any library."""
    return hasattr(type(value), "__dlpack__")


def children(value: Any) -> dict[Any, Any] | None:
    """Return what a container or an object holds, in order, or None if `value` is neither."""
    if is_array(value) or isinstance(value, _ATOMS):
        return None
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, (list, tuple, collections.deque)):
        return dict(zip(field_names(value) or range(len(value)), value, strict=False))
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


def kind_of(value: Any) -> str:
    """Return the kind of layout that a container or an object has."""
    if isinstance(value, Mapping):
        return "dict"
    if isinstance(value, tuple):
        return "namedtuple" if field_names(value) else "tuple"
    return "list" if isinstance(value, (list, collections.deque)) else "record"


def field_names(value: Any) -> Sequence[str]:
    """The fields of a named tuple, such as the one that `torch.topk` returns."""
    return getattr(value, "_fields", None) or getattr(value, "__match_args__", ())


def constant(value: Any) -> Layout:
    """Return the layout of a fixed value."""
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
    if "constant" in layout or "repr" in layout:
        return value_of(layout)
    return assemble(layout, {key: rebuild(item, tensors) for key, item in parts(layout).items()})


def assemble(layout: Layout, fields: dict[Any, Any]) -> Any:
    """Return the plain container for a container's layout, with these items."""
    if "tuple" in layout or "list" in layout:
        return (tuple if "tuple" in layout else list)(fields.values())
    if "dict" in layout:
        return Fields(fields) if "type" in layout else fields
    if "record" in layout:
        return Record(**fields)
    return _named_tuple(*fields)(*fields.values())


@functools.lru_cache(maxsize=256)
def _named_tuple(*fields: str) -> Any:
    return collections.namedtuple("Record", fields, rename=True)


def value_of(layout: Layout) -> Any:
    """The value of a constant's layout. What JSON can't hold stays text, bar torch's dtypes."""
    if "constant" in layout:
        return layout["constant"]
    text = layout["repr"]
    if text in ("inf", "-inf", "nan"):
        return float(text)
    if text.startswith("torch.") and (torch := sys.modules.get("torch")):
        dtype = vars(torch).get(text.removeprefix("torch."))
        return dtype if isinstance(dtype, torch.dtype) else text
    return text


def parts(layout: Layout) -> dict[Any, Layout]:
    """The layouts inside a container's layout, by key."""
    if "dict" in layout:
        return {value_of(key): item for key, item in layout["dict"]}
    inner = next(
        layout[kind] for kind in ("tuple", "list", "record", "namedtuple") if kind in layout
    )
    return dict(inner if isinstance(inner, dict) else enumerate(inner))
