"""The Python state that a block can reach: what it changed, and how to put it back."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from mmrewrite.capture.control_flow.runtime.sequences import Rows, Steps
from mmrewrite.capture.control_flow.subgraphs.regions import Unsupported
from mmrewrite.rewriters.module_state import attributes, holds_same, refill

_DEEPEST, _LARGEST = 6, 20_000  # what is deeper or larger is a vocabulary or a data set, not state


Changes = list[tuple[Any, Any]]  # each holder, and what it held


class _Unset:
    def __repr__(self) -> str:
        return "no value"


UNSET = _Unset()


@dataclass(eq=False)
class _Superseded:
    """Fills a list that has been replaced by one of dynamic length, for whoever still holds it."""

    successor: Rows


def _current(value: Any) -> Any:
    """Return `value`, or the list of dynamic length that has taken its place."""
    is_superseded = type(value) is list and value and isinstance(value[0], _Superseded)
    return value[0].successor if is_superseded else value


def _is_rebound(before: Any, now: Any) -> bool:
    return now is not before and now is not _current(before)


@dataclass(frozen=True)
class Slot:
    """A variable's cell, a key of a table, or the whole of a list."""

    identity: int
    key: Any
    holder: Any = field(compare=False)
    name: str = field(compare=False)


class PythonState:
    """A snapshot of the variables of `functions`, and of the lists, dicts and objects in them."""

    def __init__(self, functions: Iterable[Callable[..., Any]], unused: str = ""):
        self._saved: dict[int, tuple[Any, str, Any]] = {}  # each holder, its name and its content
        self._seen: dict[int, Any] = {}
        self._unused: set[int] = set()
        for function in functions:
            cells = _cells(function)
            self._unused |= {id(cells[name]) for name in unused.split() if name in cells}
        pending = deque((function, "", 0) for function in functions)
        while pending:
            value, name, depth = pending.popleft()
            if id(value) not in self._seen and depth <= _DEEPEST:
                self._seen[id(value)] = value
                pending += self._save(value, name, depth)

    def _save(self, value: Any, name: str, depth: int) -> list[tuple[Any, str, int]]:
        """Record one holder, and return what it holds."""
        inner: Iterable[tuple[Any, str]] = ()
        if isinstance(value, (FunctionType, MethodType)):
            inner = [(cell, variable) for variable, cell in _cells(value).items()]
            inner = [*inner, (getattr(value, "__self__", None), name)]
        elif isinstance(value, Steps) and not isinstance(value, Rows):
            return []
        elif isinstance(value, (CellType, Rows)):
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

    def changed(self) -> list[Slot]:
        """Return the slots that changed. Lists come first, as writing one may rebind others."""
        lists: list[Slot] = []
        others: list[Slot] = []
        for identity, (holder, name, before) in self._saved.items():
            if identity in self._unused or self._is_intact(holder):
                continue
            if isinstance(holder, (set, deque)):
                raise Unsupported(f"{name} is a {type(holder).__name__}, which may not change here")
            if isinstance(holder, dict):
                now = _content(holder)
                keys = (
                    k for k in before | now if _is_rebound(before.get(k, UNSET), now.get(k, UNSET))
                )
                others += [Slot(identity, key, holder, f"{name}.{key}") for key in keys]
            elif isinstance(holder, list) or _is_rebound(before, _content(holder)):
                slot = Slot(identity, None, holder, name)
                (lists if isinstance(holder, list) else others).append(slot)
        return lists + others

    def read(self, slot: Slot) -> Any:
        """Return the slot's value, in a form that `restore` leaves alone."""
        holder = _current(slot.holder)
        if isinstance(holder, dict):
            return self.detached(holder.get(slot.key, UNSET))
        if isinstance(holder, Rows):
            return holder.copy()
        return self.detached(_content(holder))

    def detached(self, value: Any, depth: int = 0) -> Any:
        """Copy the lists and dicts in `value` that have changed since the snapshot."""
        value = _current(value)
        is_changed = id(value) in self._saved and not self._is_intact(value)
        if isinstance(value, Steps):
            return value.copy() if is_changed else value
        if type(value) not in (list, tuple, dict) or depth > _DEEPEST:
            return value
        old = list(value.values() if isinstance(value, dict) else value)
        new = [self.detached(item, depth + 1) for item in old]
        if not is_changed and holds_same(new, old):
            return value
        return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)

    def write(self, values: Mapping[Slot, Any]) -> None:
        """Assign each slot its value, or delete it for `UNSET`."""
        for slot, value in sorted(values.items(), key=lambda v: not isinstance(v[0].holder, list)):
            holder = slot.holder
            if isinstance(holder, dict):
                if value is UNSET:
                    holder.pop(slot.key, None)
                else:
                    holder[slot.key] = value
            elif isinstance(value, Rows) and type(holder) is list:
                self.supersede(holder, value)
            else:
                _fill(holder, vars(value) if isinstance(holder, Rows) else value)

    def supersede(self, old: list[Any], rows: Rows) -> None:
        """Put a list of dynamic length wherever `old` is held."""
        for holder, _, _ in self._saved.values():
            if isinstance(holder, CellType) and _content(holder) is old:
                holder.cell_contents = rows
            elif isinstance(holder, dict) or type(holder) is list:
                items = holder.items() if isinstance(holder, dict) else enumerate(holder)
                for key in [key for key, item in items if item is old]:
                    holder[key] = rows
        old[:] = [_Superseded(rows)]

    def successor(self, holder: Any) -> Slot | None:
        """The slot of the list that `holder` has taken the place of."""
        for identity, (old, name, _) in self._saved.items():
            if old is not holder and _current(old) is holder:
                return Slot(identity, None, old, name)
        return None

    def restore(self) -> Changes:
        """Put everything back as it was. Returns what `read_after` needs to see it again."""
        changes = []
        for holder, _, before in self._saved.values():
            if not self._is_intact(holder):
                changes.append((holder, _content(holder)))
                _fill(holder, before)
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
        return now is before if isinstance(holder, CellType) else holds_same(now, before)


_LEAVES = (torch.Tensor, str, int, float, type(None), torch.SymInt, torch.SymFloat, torch.SymBool)
_MODULE_MACHINERY = frozenset(vars(nn.Module()))


def _cells(function: Any) -> dict[str, CellType]:
    cells = getattr(function, "__closure__", None)
    return dict(zip(function.__code__.co_freevars, cells, strict=True)) if cells else {}


def _content(holder: Any) -> Any:
    if isinstance(holder, CellType):
        with contextlib.suppress(ValueError):
            return holder.cell_contents
        return UNSET
    if isinstance(holder, (Rows, dict)):
        return dict(vars(holder) if isinstance(holder, Rows) else holder.items())
    return list(holder)


def _fill(holder: Any, content: Any) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = content
        if content is UNSET:
            del holder.cell_contents
    elif isinstance(holder, Rows):
        vars(holder).update(content)
    else:
        refill(holder, content)
