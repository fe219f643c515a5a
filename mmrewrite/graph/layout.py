"""Take arguments and results apart into leaves, and put them together again.

A `TreeSpec` is pickled with its traced module and keeps the values' classes, which neither the JSON
layouts of a manifest nor torch's pytree, with its registered classes only, can do.
"""

from __future__ import annotations

import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx

from mmrewrite.capture.structure import children
from mmrewrite.graph.errors import GraphError
from mmrewrite.graph.sources import AttrSource, GetItemSource, LocalSource, Source

RESULT = LocalSource("result")

Leaves = list[tuple[Source, Any]]


@dataclass(frozen=True, eq=False)
class TreeSpec:
    """A container of type `kind`; or with no `kind`, a leaf or a fixed `value`.

    `mirrored` names the items that a dict also holds as attributes, as transformers' outputs do.
    """

    kind: type | None = None
    items: tuple[tuple[Any, TreeSpec], ...] = ()
    fields: tuple[tuple[str, TreeSpec], ...] = ()
    mirrored: tuple[str, ...] = ()
    value: Any = None
    is_leaf: bool = False

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """Make a value of this structure and its classes, with `leaves` in it."""
        return self._unflatten(iter(leaves))

    def _unflatten(self, leaves: Iterator[Any]) -> Any:
        kind = self.kind
        if kind is None:
            return next(leaves) if self.is_leaf else self.value
        items = {key: part._unflatten(leaves) for key, part in self.items}
        fields = {name: part._unflatten(leaves) for name, part in self.fields}
        if issubclass(kind, tuple):
            return getattr(kind, "_make", kind)(list(items.values()))
        made = kind.__new__(kind)  # type: ignore[call-overload]
        if isinstance(made, list):
            made.extend(items.values())
        elif isinstance(made, dict):
            plain: Any = OrderedDict if isinstance(made, OrderedDict) else dict
            for key, item in items.items():
                plain.__setitem__(made, key, item)
        for name, item in (*fields.items(), *((name, items[name]) for name in self.mirrored)):
            object.__setattr__(made, name, item)
        return made

    def flatten(self, value: Any, source: Source) -> list[Any]:
        """Return the leaves of `value`, which must have this structure."""
        if self.is_leaf:
            return [value]
        if self.kind is None:
            if not same_value(value, self.value):
                raise _differs(source, repr(self.value), value)
            return []
        keys = [key for key, _ in self.items]
        if issubclass(self.kind, dict):
            if not isinstance(value, Mapping) or set(value) != set(keys):
                raise _differs(source, f"a dict with the keys {keys}", value)
        elif issubclass(self.kind, (tuple, list)):
            if not isinstance(value, (tuple, list)) or len(value) != len(keys):
                raise _differs(source, f"a sequence of {len(keys)}", value)
        elif not all(hasattr(value, name) for name, _ in self.fields):
            raise _differs(source, f"a {self.kind.__name__}", value)
        leaves = []
        for key, part in self.items:
            leaves += part.flatten(value[key], GetItemSource(source, key))
        for name, part in self.fields:
            leaves += part.flatten(getattr(value, name, None), AttrSource(source, name))
        return leaves

    def key(self) -> Any:
        """Something that is equal for two specs that are alike."""
        parts = tuple((name, part.key()) for name, part in (*self.items, *self.fields))
        return self.kind, parts, self.is_leaf, identity_of(self.value)

    def __str__(self) -> str:
        return "..." if self.kind is None else f"<{self.kind.__name__}>"


LEAF = TreeSpec(is_leaf=True)
Layout = TreeSpec  # its name in pickles from release 0.1.0


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def flatten_tree(
    value: Any,
    source: Source = RESULT,
    is_leaf: Callable[[Any], bool] = is_tensor,
    open_all: bool = False,
) -> tuple[TreeSpec, Leaves]:
    """Return the spec and the leaves. An object without leaves stays whole, unless `open_all`."""
    leaves: Leaves = []
    opened: set[int] = set()

    def visit(value: Any, source: Source) -> TreeSpec:
        if is_leaf(value):
            leaves.append((source, value))
            return LEAF
        contents = None if id(value) in opened else _contents(value)
        if contents is None:
            return TreeSpec(value=value)
        items, fields = contents
        mirrored = tuple(name for name in fields if name in items and items[name] is fields[name])
        count = len(leaves)
        opened.add(id(value))
        spec = TreeSpec(
            type(value),
            tuple((key, visit(item, GetItemSource(source, key))) for key, item in items.items()),
            tuple(
                (name, visit(item, AttrSource(source, name)))
                for name, item in fields.items()
                if name not in mirrored
            ),
            mirrored,
        )
        opened.discard(id(value))
        whole = len(leaves) == count and not open_all and not isinstance(value, (tuple, list, dict))
        return TreeSpec(value=value) if whole else spec

    return visit(value, source), leaves


def _contents(value: Any) -> tuple[dict[Any, Any], dict[str, Any]] | None:
    """Return the items and the attributes of a value that `unflatten` can make again, or None."""
    if isinstance(value, tuple):
        return dict(enumerate(value)), {}
    fields = getattr(value, "__dict__", {})
    if isinstance(value, (list, dict)):
        return dict(enumerate(value) if isinstance(value, list) else value.items()), fields
    is_plain = type(value).__new__ is object.__new__ or isinstance(value, types.SimpleNamespace)
    if not is_plain or callable(value) or isinstance(value, fx.Node):
        return None
    if getattr(type(value), "__slots__", None) and not isinstance(value, Mapping):
        return {}, {**(children(value) or {}), **fields}
    return ({}, fields) if hasattr(value, "__dict__") else None


def same_value(given: Any, fixed: Any) -> bool:
    if given is fixed:
        return True
    if isinstance(fixed, np.ndarray) or isinstance(given, np.ndarray):
        return bool(np.array_equal(given, fixed))
    return not is_tensor(given) and bool(given == fixed)


def identity_of(value: Any) -> Any:
    """Tell constants apart by type and value where that is safe, and else by identity."""
    simple = (type(None), int, float, complex, str, torch.dtype, torch.device, np.generic)
    return (type(value), repr(value)) if isinstance(value, simple) else id(value)


def _differs(source: Source, expected: str, value: Any) -> GraphError:
    given = "a tensor" if is_tensor(value) else repr(value)[:80]
    if isinstance(value, (tuple, list, Mapping)):
        given = f"the keys {list(value)}" if isinstance(value, Mapping) else f"{len(value)} items"
    return GraphError(
        f"{source} was {expected} when this module was traced, and that is fixed; now it is "
        f"given {given}. Trace the model again with this argument."
    )
