"""The Python state that a block can reach: what it changed, and how to put it back."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from mmrewrite.capture.control_flow.runtime.dynamic_list import DynamicList
from mmrewrite.capture.control_flow.runtime.sequences import Steps
from mmrewrite.capture.control_flow.runtime.session import session
from mmrewrite.capture.control_flow.runtime.unknown_set import UnknownSet
from mmrewrite.capture.control_flow.runtime.values import UNSET, parts_of, rebuilt
from mmrewrite.capture.control_flow.runtime.variant import Variant
from mmrewrite.capture.control_flow.subgraphs.regions import Unsupported
from mmrewrite.rewriters.module_state import attributes, holds_same, refill

_DEEPEST, _LARGEST = 6, 20_000  # what is deeper or larger is a vocabulary or a data set, not state


Changes = list[tuple[Any, Any]]  # each holder, and what it held


@dataclass(eq=False)
class _Superseded:
    """Fills a list that has been replaced by one of dynamic length, for whoever still holds it."""

    successor: DynamicList


def current(value: Any) -> Any:
    """Return `value`, or the list of dynamic length that has taken its place."""
    is_superseded = type(value) is list and value and isinstance(value[0], _Superseded)
    return value[0].successor if is_superseded else value


def _is_rebound(before: Any, now: Any) -> bool:
    return now is not before and now is not current(before)


@dataclass(frozen=True)
class Slot:
    """A variable's cell, a key of a table, or the whole of a list or a set."""

    identity: int
    key: Any
    holder: Any = field(compare=False)
    name: str = field(compare=False)


@dataclass(frozen=True, eq=False)
class Place:
    """A cell, or an item of a list or table, that holds `variant`. A cell's key is its name."""

    holder: Any
    key: Any
    variant: Variant

    def holds(self, value: Any) -> bool:
        """Whether a cell holds `value`."""
        return not _is_rebound(value, _content(self.holder))

    def put(self, value: Any) -> None:
        """Replace what it holds."""
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = value
        else:
            self.holder[self.key] = value


class PythonState:
    """A snapshot of the variables of `functions`, and of the lists, dicts and objects in them.

    For one step of a loop, `outer` is the snapshot from before the loop.
    """

    def __init__(
        self,
        functions: Iterable[Callable[..., Any]],
        unused: str = "",
        outer: PythonState | None = None,
    ):
        self._originals: dict[int, tuple[Any, Any]] = outer._originals if outer else {}
        self._saved: dict[int, tuple[Any, str, Any]] = {}  # each holder, its name and its content
        self._seen: dict[int, Any] = {}
        self._unused: set[int] = set()
        self.functions = list(functions)
        for function in self.functions:
            cells = cells_of(function)
            self._unused |= {id(cells[name]) for name in unused.split() if name in cells}
        pending = deque((function, "", 0) for function in self.functions)
        while pending:
            value, name, depth = pending.popleft()
            if id(value) not in self._seen and depth <= _DEEPEST:
                self._seen[id(value)] = value
                pending += self._save(value, name, depth)

    def _save(self, value: Any, name: str, depth: int) -> list[tuple[Any, str, int]]:
        """Record one holder, and return what it holds."""
        inner: Iterable[tuple[Any, str]] = ()
        if isinstance(value, (FunctionType, MethodType)):
            inner = [(cell, variable) for variable, cell in cells_of(value).items()]
            inner = [*inner, (getattr(value, "__self__", None), name)]
        elif isinstance(value, Steps) and not isinstance(value, DynamicList):
            return []
        elif isinstance(value, Variant):
            inner = [(option, name) for _, option in value.options]
        elif isinstance(value, (CellType, DynamicList)):
            self._saved[id(value)] = (value, name, content := _content(value))
            inner = [(content, name)] if isinstance(value, CellType) else ()
        elif isinstance(value, (list, dict, set, deque, tuple)):
            if len(value) > _LARGEST:
                return []
            if not isinstance(value, tuple):
                self._saved[id(value)] = (value, name, _content(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            inner, depth = [(item, f"{name}.{key}") for key, item in items], depth + 1
        elif isinstance(value, nn.Module):
            self._saved[id(vars(value))] = (vars(value), name, dict(vars(value)))
            tables = [(value._buffers, name)] if value._buffers else []
            public = {k: v for k, v in vars(value).items() if k not in _MODULE_MACHINERY}
            public.update(value._modules.items())  # a scripted module's is no dict
            inner = tables + [(v, f"{name}.{k}") for k, v in public.items()]
            depth = 0
        elif (table := attributes(value)) is not None:
            inner = [(table, name)]
        return [(item, path, depth) for item, path in inner if not isinstance(item, _LEAVES)]

    def knows(self, value: Any) -> bool:
        """Whether `value` was reachable when the snapshot was taken."""
        return id(value) in self._seen

    def has(self, slot: Slot) -> bool:
        """Whether the snapshot has the holder of `slot`."""
        return slot.identity in self._saved

    def variables(self) -> list[Any]:
        """Return the present values of the variables that may still be read."""
        held = (holder for key, (holder, _, _) in self._saved.items() if key not in self._unused)
        return [_content(holder) for holder in held if isinstance(holder, CellType)]

    def variants(self) -> Iterator[Place]:
        """Yield each place that now holds a `Variant`, the nearest first."""
        for holder, name, _ in self._saved.values():
            parts = {name: _content(holder)} if isinstance(holder, CellType) else parts_of(holder)
            for key, part in (parts or {}).items():
                if isinstance(part, Variant):
                    yield Place(holder, key, part)
                elif type(part) is tuple and any(isinstance(item, Variant) for item in part):
                    raise Unsupported(
                        "this loop changes the form of an item that it has yet to come to. "
                        "Loop over a copy of the list"
                    )

    def changed(self) -> list[Slot]:
        """Return the slots that changed. Lists come first, as writing one may rebind others."""
        lists: list[Slot] = []
        others: list[Slot] = []
        for identity, (holder, name, before) in self._saved.items():
            if identity in self._unused or self._is_intact(holder):
                continue
            if isinstance(holder, deque):
                raise Unsupported(f"{name} is a deque, which may not change here. Use a list")
            if isinstance(holder, dict):
                now = _content(holder)
                keys = (
                    k for k in before | now if _is_rebound(before.get(k, UNSET), now.get(k, UNSET))
                )
                others += [
                    Slot(identity, key, holder, f"{name}.{key}")
                    for key in keys
                    if key not in _CACHES
                ]
            elif isinstance(holder, list) or _is_rebound(before, _content(holder)):
                slot = Slot(identity, None, holder, name)
                (lists if isinstance(holder, list) else others).append(slot)
        return lists + others

    def read(self, slot: Slot) -> Any:
        """Return the slot's value, in a form that `restore` leaves alone."""
        holder = current(slot.holder)
        if isinstance(holder, dict):
            return self.detached(holder.get(slot.key, UNSET))
        if isinstance(holder, DynamicList):
            return holder.copy()
        return self.detached(_content(holder))

    def detached(self, value: Any, depth: int = 0) -> Any:
        """Copy the containers and objects in `value` that have changed since the snapshot."""
        value = current(value)
        if isinstance(value, Variant):
            options = [(test, self.detached(option, depth)) for test, option in value.options]
            is_same = all(new[1] is old[1] for new, old in zip(options, value.options, strict=True))
            return value if is_same else value.with_options(options)
        holder = value if isinstance(value, (list, dict, set)) else attributes(value)
        is_changed = id(holder) in self._saved and not self._is_intact(holder)
        if isinstance(value, (Steps, set)):
            return value.copy() if is_changed else value
        old = parts_of(value)
        if old is None or len(old) > _LARGEST or depth > _DEEPEST:
            return value
        new = {key: self.detached(part, depth + 1) for key, part in old.items()}
        if not is_changed and holds_same(new, old):
            return value
        twin = rebuilt(value, new)
        if type(value) not in (list, dict) and not isinstance(value, tuple):
            self._originals[id(twin)] = (twin, self.original(value))
        return twin

    def original(self, value: Any) -> Any:
        """Return the object of which `detached` has made `value` a copy, or else `value`."""
        return self._originals.get(id(value), (value, value))[1]

    def write(self, values: Mapping[Slot, Any]) -> None:
        """Assign each slot its value, or delete it for `UNSET`."""
        for slot, value in sorted(values.items(), key=lambda v: not isinstance(v[0].holder, list)):
            holder = slot.holder
            if isinstance(holder, dict):
                if value is UNSET:
                    holder.pop(slot.key, None)
                else:
                    holder[slot.key] = value
            elif isinstance(value, UnknownSet) and isinstance(holder, set):
                self._replace(holder, value)
            elif isinstance(value, DynamicList) and type(holder) is list:
                self.supersede(holder, value)
            else:
                _fill(holder, vars(value) if isinstance(holder, DynamicList) else value)

    def supersede(self, old: list[Any], rows: DynamicList) -> None:
        """Put a list of dynamic length wherever `old` is held."""
        self._replace(old, rows)
        old[:] = [_Superseded(rows)]

    def _replace(self, old: Any, new: Any) -> None:
        for holder, _, _ in self._saved.values():
            if isinstance(holder, CellType) and _content(holder) is old:
                holder.cell_contents = new
            elif isinstance(holder, dict) or type(holder) is list:
                items = holder.items() if isinstance(holder, dict) else enumerate(holder)
                for key in [key for key, item in items if item is old]:
                    holder[key] = new

    def restore(self) -> Changes:
        """Put everything back as it was. Returns what `read_after` needs to see it again."""
        changes = []
        for holder, _, before in self._saved.values():
            if not self._is_intact(holder):
                changes.append((holder, _content(holder)))
                _fill(holder, before)
                session().read_only.forget(holder)
        return changes

    def read_after(self, changes: Changes, slots: Iterable[Slot]) -> list[Any]:
        """Return the values that `slots` had with `changes`, which `restore` has undone."""
        for holder, content in changes:
            _fill(holder, content)
        try:
            return [self.read(slot) for slot in slots]
        finally:
            self.restore()

    def _is_intact(self, holder: Any) -> bool:
        now, before = _content(holder), self._saved[id(holder)][2]
        if isinstance(holder, set):
            return bool(now == before)
        return now is before if isinstance(holder, CellType) else holds_same(now, before)


_LEAVES = (torch.Tensor, str, int, float, type(None), torch.SymInt, torch.SymFloat, torch.SymBool)
_CACHES = ("_flat_weights", "_flat_weight_refs")  # which an LSTM or a GRU makes again if need be
_MODULE_MACHINERY = frozenset(vars(nn.Module()))


def cells_of(function: Any) -> dict[str, CellType]:
    """Return the variables that a nested function shares with those around it."""
    cells = getattr(function, "__closure__", None)
    return dict(zip(function.__code__.co_freevars, cells, strict=True)) if cells else {}


def _content(holder: Any) -> Any:
    if isinstance(holder, CellType):
        with contextlib.suppress(ValueError):
            return holder.cell_contents
        return UNSET
    if isinstance(holder, (DynamicList, dict)):
        return dict(vars(holder) if isinstance(holder, DynamicList) else holder.items())
    return set(holder) if isinstance(holder, set) else list(holder)


def _fill(holder: Any, content: Any) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = content
        if content is UNSET:
            del holder.cell_contents
    elif isinstance(holder, DynamicList):
        vars(holder).update(content)
    else:
        refill(holder, content)
