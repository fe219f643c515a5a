"""Variants: the files of one part of a pipeline, each for calls of one structure.

A variant's file has only tensors. Its `Variant` says how they make up the result, and what the call
does to its arguments. That takes a few kinds of layout beyond those of `structure`:

    {"argument": "cache.layers.0"}      the very object that the call had there
    {"number": 0}, {"array": 0}         the first output, as a Python number or a NumPy array
    {"class": "module:Name", ...}       on a container, a record or an enum member; a container may
                                        also have "attributes", in which {"item": key} is its item
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmrewrite.runtime.structure import Layout, assemble, children, parts, value_of

# Makes a value from a layout that has a class, given its items and its attributes.
Construct = Callable[[Layout, dict[Any, Any], dict[str, Any]], Any]


@dataclass(frozen=True)
class Change:
    """What a call does to the object `at` a path in its arguments.

    `items` and `attributes` are assigned, or deleted where the layout is None. A list gets all its
    items anew. A tensor is overwritten with the output `write`.
    """

    at: str
    items: Sequence[tuple[Any, Layout | None]] | None = None
    attributes: Mapping[str, Layout | None] = field(default_factory=dict)
    write: int | None = None


@dataclass(frozen=True)
class Variant:
    """A file's place in a pipeline. `of` is the attribute path of the part.

    A call that fits gives each of the `required` arguments. For the inputs named in `numbers`, the
    application has Python numbers: the file takes a scalar, or an empty tensor of that length.
    """

    of: str
    result: Layout
    changes: Sequence[Change] = ()
    required: Sequence[str] = ()
    numbers: Sequence[str] = ()

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Variant:
        """Return the variant that a manifest stores."""
        changes = [Change(**change) for change in fields["changes"]]
        names = (list(map(str, fields[key])) for key in ("required", "numbers"))
        return cls(str(fields["of"]), dict(fields["result"]), changes, *names)


def named_values(
    arguments: Mapping[str, Any], inside: Callable[[Any], Mapping[Any, Any] | None] = children
) -> dict[str, Any]:
    """Return each of a call's arguments and all that is `inside` them, by dotted path."""
    found = {}

    def add(items: Mapping[Any, Any], prefix: str, open_: tuple[int, ...]) -> None:
        for key, value in items.items():
            found[f"{prefix}{key}"] = value
            if id(value) not in open_ and (inner := inside(value)):
                add(inner, f"{prefix}{key}.", (*open_, id(value)))

    add(arguments, "", ())
    return found


def plain(layout: Layout, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    """Make a stand-in for an object, with no need of its class."""
    return value_of(layout) if "repr" in layout else assemble(layout, items)


@dataclass(frozen=True)
class Completion:
    """Ends one call, given its `outputs` and the `named_values` of its arguments."""

    outputs: Sequence[Any]
    arguments: Mapping[str, Any]
    construct: Construct
    write: Callable[[Any, Any], None]

    def __call__(self, variant: Variant) -> Any:
        """Make the variant's changes to the arguments, and return its result."""
        for change in variant.changes:
            self._apply(change, self.arguments[change.at])
        return self._value(variant.result)

    def _apply(self, change: Change, target: Any) -> None:
        if change.write is not None:
            self.write(target, self.outputs[change.write])
        if change.items is not None and isinstance(target, (list, collections.deque)):
            target.clear()
            target.extend(self._value(layout or {}) for _, layout in change.items)
        elif change.items is not None:
            self._assign(target, change.items)
        for name, layout in change.attributes.items():
            if isinstance(target, MutableMapping) and not hasattr(target, "__dict__"):
                self._assign(target, [(name, layout)])  # a dict that stands in for the object
            elif layout is None:
                object.__delattr__(target, name)
            else:
                object.__setattr__(target, name, self._value(layout))

    def _assign(self, target: Any, items: Sequence[tuple[Any, Layout | None]]) -> None:
        for key, layout in items:
            if layout is None:
                del target[key]
            else:
                target[key] = self._value(layout)

    def _value(self, layout: Layout, siblings: Mapping[Any, Any] | None = None) -> Any:
        if "tensor" in layout:
            return self.outputs[layout["tensor"]]
        if "argument" in layout:
            return self.arguments[layout["argument"]]
        if "number" in layout:
            return self.outputs[layout["number"]].item()
        if "array" in layout:
            return np.asarray(self.outputs[layout["array"]])
        if "item" in layout:
            return (siblings or {})[layout["item"]]
        if "constant" in layout or "repr" in layout:
            return self.construct(layout, {}, {}) if "class" in layout else value_of(layout)
        items = {key: self._value(item, siblings) for key, item in parts(layout).items()}
        if "class" not in layout:
            return assemble(layout, items)
        attributes = layout.get("attributes", {}).items()
        return self.construct(layout, items, {k: self._value(v, items) for k, v in attributes})
