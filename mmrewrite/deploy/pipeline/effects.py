"""Describe what a call returned and did to its arguments, so that a file's outputs can redo it."""

from __future__ import annotations

import collections
import dataclasses
import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from mmrewrite.capture.structure import children
from mmrewrite.deploy.pipeline.classes import name_of_class, why_not_constructible
from mmrewrite.runtime.structure import NUMBERS, Layout, constant, kind_of, value_of
from mmrewrite.runtime.variants import Change, named_values
from mmrewrite.torch_compat.tracing import version_of

RESULT = ""  # the root of a source that is not in an argument
# The path of an argument, or RESULT, and then the steps from there to a tensor or a number.
# A step is a key, and whether that names an attribute beside the items.
Source = tuple[str, tuple[tuple[Any, bool], ...]]

_BUILT_IN = (tuple, list, dict)


class Unstorable(Exception):
    """The call makes a value that no file can. The message is a clause: "it returns ..."."""


@dataclass
class Effects:
    """`sources` says where each output comes from. `changed` are the paths that got new values."""

    result: Layout = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list, compare=False)
    changed: set[str] = field(default_factory=set, compare=False)


def further_attributes(value: Any) -> dict[str, Any]:
    """Return the attributes of a container or a dataclass that are not among its `children`."""
    if not isinstance(value, (*_BUILT_IN, Mapping)) and not dataclasses.is_dataclass(value):
        return {}
    own = children(value) or {} if kind_of(value) == "record" else {}
    return {key: item for key, item in getattr(value, "__dict__", {}).items() if key not in own}


def follow(source: Source, result: Any, arguments: Mapping[str, Any]) -> Any:
    """Return what is at `source` now. `arguments` are the `named_values` from before the call."""
    root, steps = source
    value = result if root == RESULT else arguments[root]
    for key, is_attribute in steps:
        value = (further_attributes(value) if is_attribute else children(value) or {})[key]
    return value


class Arguments:
    """A call's arguments, as they were before it. No tensor is copied or read."""

    def __init__(self, arguments: Mapping[str, Any]):
        self.values = named_values(arguments)
        self._nested = {path for path in self.values if path not in arguments}
        self._paths = {id(value): path for path, value in reversed(self.values.items())}
        self._before = {path: _content(value) for path, value in self.values.items()}

    def effects(self, result: Any, changed: Collection[str] = ()) -> Effects:
        """Describe the call that gave `result`. The paths `changed` count as such in any case."""
        self._effects, self._changed = Effects(), changed
        self._written = {
            path
            for path, value in self.values.items()
            if torch.is_tensor(value)
            and (_content(value) != self._before[path] or f"{path}[]" in changed)
        }
        self._effects.result = self._layout(result, (RESULT, ()))
        for path, value in self.values.items():
            if self._paths[id(value)] == path and (change := self._change(path, value)):
                self._effects.changes.append(change)
        return self._effects

    def _change(self, path: str, value: Any) -> Change | None:
        before, now = self._before[path], _content(value)
        if path in self._written:
            self._effects.changed.add(f"{path}[]")
            return Change(path, write=self._output((path, ())))
        if torch.is_tensor(value):
            return None
        if children(value) is None:
            if now != before:
                raise Unstorable(f"it changes {path}, a {type(value).__name__}, in place")
            return None
        changed = self._edits(path, before[0], now[0], False)
        if kind_of(value) == "record":
            edits = {**changed, **self._edits(path, before[1], now[1], True)}
            return Change(path, attributes=edits) if edits else None
        if changed and kind_of(value) == "list":
            kept = {key: {"argument": f"{path}.{key}"} for key in now[0]}
            return Change(path, [(key, changed.get(key, kept[key])) for key in kept])
        for key in changed:
            _require_key(key)
        return Change(path, list(changed.items())) if changed else None

    def _edits(
        self, path: str, before: Mapping[Any, Any], now: Mapping[Any, Any], further: bool
    ) -> dict[Any, Layout | None]:
        edits: dict[Any, Layout | None] = {key: None for key in before if key not in now}
        for key, item in now.items():
            if key not in before or f"{path}.{key}" in self._changed or not _is(item, before[key]):
                self._effects.changed.add(f"{path}.{key}")
                edits[key] = self._layout(item, (path, ((key, further),)))
        return edits

    def _output(self, source: Source) -> int:
        self._effects.sources.append(source)
        return len(self._effects.sources) - 1

    def _layout(
        self,
        value: Any,
        source: Source,
        siblings: Mapping[int, Any] | None = None,
        open_: tuple[int, ...] = (),
    ) -> Layout:
        """`siblings` has the keys of the items of the object whose attribute `value` is in."""
        path = self._paths.get(id(value))
        if siblings and id(value) in siblings:
            return {"item": siblings[id(value)]}
        if torch.is_tensor(value):
            is_forced = source[1] and f"{source[0]}.{source[1][0][0]}" in self._changed
            is_kept = path in self._written or (path in self._nested and not is_forced)
            return {"argument": path} if is_kept else {"tensor": self._output(source)}
        if isinstance(value, enum.Enum):
            return {"repr": value.name, "class": name_of_class(type(value))}
        if isinstance(value, NUMBERS) and (source[0] == RESULT or type(value) is not bool):
            return {"number": self._output(source)}
        if type(value) is np.ndarray and path is None and value.dtype.kind in "biufc":
            return {"array": self._output(source)}
        if isinstance(value, torch.device):
            return {"repr": str(value), "class": name_of_class(torch.device)}
        if value is None or type(value) in (bool, str) or isinstance(value, torch.dtype):
            return constant(value)
        if path is not None and (type(value) is not tuple or value):  # all empty tuples are one
            return {"argument": path}
        reason = why_not_constructible(type(value))
        if (items := children(value)) is None or id(value) in open_ or reason:
            what = "returns" if source[0] == RESULT else f"stores in {source[0]}"
            raise Unstorable(f"it {what} a {type(value).__name__}{reason}")
        return self._container(value, items, source, siblings, (*open_, id(value)))

    def _container(
        self,
        value: Any,
        items: Mapping[Any, Any],
        source: Source,
        siblings: Mapping[int, Any] | None,
        open_: tuple[int, ...],
    ) -> Layout:
        def inner(key: Any, item: Any, further: bool, known: Mapping[int, Any] | None) -> Layout:
            _require_key(key)
            return self._layout(item, (source[0], (*source[1], (key, further))), known, open_)

        kind = kind_of(value)
        layouts = {key: inner(key, item, False, siblings) for key, item in items.items()}
        if kind == "dict":
            layout: Layout = {kind: [[constant(key), item] for key, item in layouts.items()]}
        else:
            layout = {kind: list(layouts.values()) if kind in ("tuple", "list") else layouts}
        if type(value) not in _BUILT_IN:
            layout |= {"type": type(value).__name__, "class": name_of_class(type(value))}
            known = {id(item): key for key, item in items.items() if not _is_atom(item)}
            further = further_attributes(value).items()
            layout["attributes"] = {key: inner(key, item, True, known) for key, item in further}
        if isinstance(value, collections.deque):
            layout["attributes"] = {"maxlen": constant(value.maxlen)}
        return layout


def _is_atom(value: Any) -> bool:
    return value is None or isinstance(value, (str, *NUMBERS))


def _is(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and _is_atom(a) and a == b)


def _require_key(key: Any) -> None:
    if "constant" not in constant(key) or value_of(constant(key)) != key:
        raise Unstorable(f"it makes a dict with the key {key!r:.60}")


def _content(value: Any) -> Any:
    """Enough to tell later whether `value` was changed in place."""
    if torch.is_tensor(value):
        return version_of(value)
    if (items := children(value)) is not None:
        return items, further_attributes(value)
    return constant(value) if isinstance(value, (np.ndarray, set, bytearray)) else None
