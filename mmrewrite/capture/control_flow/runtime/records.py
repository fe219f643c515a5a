"""A list of dynamic length whose items are tuples, dicts or objects, as a list for each field."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from mmrewrite.capture.control_flow.runtime.dynamic_list import DynamicList
from mmrewrite.capture.control_flow.runtime.rows import Rows, is_row
from mmrewrite.capture.control_flow.runtime.sequences import ONLY_LOOPED, Steps, kind_of_number
from mmrewrite.capture.control_flow.runtime.session import Unjoinable, session
from mmrewrite.capture.control_flow.runtime.values import (
    DEEPEST,
    are_equal,
    describe,
    have_same_parts,
    parts_of,
    rebuilt,
)


class Records(DynamicList):
    """The stored items are like `sample`, with the fields in `columns`. The others are constant."""

    def __init__(self, sample: Any, columns: dict[Any, DynamicList]):
        self.sample, self.columns, self.tail = sample, columns, ()

    @classmethod
    def of(cls, lists: Sequence[Any], name: str = "a list") -> Records:
        sample, keys = fields_of(lists, name)
        columns = {
            key: stored([column(items, key) for items in lists], field_name(name, sample, key))
            for key in keys
        }
        return Records(sample, columns)

    def stored_count(self) -> Any:
        return next(iter(self.columns.values())).count_of()

    def stored_at(self, position: Any) -> Any:
        item = rebuilt(self.sample, {key: part.at(position) for key, part in self.columns.items()})
        session().read_only.add(item)
        return item

    def stored_selection(self, positions: torch.Tensor) -> Records:
        columns = {key: part.selected(positions) for key, part in self.columns.items()}
        return Records(self.sample, columns)

    @property
    def numbers(self) -> bool:
        """Whether the fields are Python's numbers."""
        return all(getattr(part, "numbers", False) for part in self.columns.values())

    def as_tensor(self) -> torch.Tensor:
        """Return tuples of numbers as the rows of a matrix."""
        if not isinstance(self.sample, (tuple, list)) or len(self.sample) > len(self.columns):
            raise Unjoinable(f"no tensor can be made of a list that holds {describe(self.sample)}")
        parts = [column(self, key).as_tensor() for key in self.columns]
        dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
        return torch.stack([part.to(dtype) for part in parts], 1)


def are_records(lists: Sequence[Any]) -> bool:
    """Whether the items of `lists` are stored by field, and not as the rows of one tensor."""
    for items in lists:
        if isinstance(items, DynamicList):
            return isinstance(items, Records)
        if isinstance(items, Steps):
            raise Unjoinable(ONLY_LOOPED)
    return not all(is_row(item) for items in lists for item in items)


def stored(lists: Sequence[Any], name: str = "a list") -> DynamicList:
    """Return one list of dynamic length with all the items of `lists`, which may be plain."""
    return (Records if are_records(lists) else Rows).of(lists, name)


def column(items: Any, key: Any) -> Any:
    """Return the list of one field of each of `items`."""
    if not isinstance(items, Records):
        return [_fields(item)[key] for item in items]
    values = items.columns[key].copy()
    values.tail += tuple(column(items.tail, key))
    return values


def fields_of(lists: Sequence[Any], name: str) -> tuple[Any, list[Any]]:
    """Return one item of `lists`, and the keys of the fields in which they may differ.

    Raise `Unjoinable` about `name` if the items differ in anything but tensors and numbers.
    """
    if any(isinstance(items, Rows) for items in lists):
        raise _unlike(name, "tensors or numbers on only one path")
    first, *others = (
        item
        for items in lists
        for item in ((items.sample, *items.tail) if isinstance(items, Records) else items)
    )
    keys = [key for key, part in _fields(first).items() if _has_data(part)]
    if not keys:
        raise Unjoinable(
            f"{name} varies in length and holds {describe(first)}, which a file can't store. "
            "Put tensors or numbers in it, such as an index"
        )
    for other in others:
        if not have_same_parts(first, other):
            raise _unlike(name, f"{describe(first)} and {describe(other)}")
        for key, ours in _fields(first).items():
            theirs = _fields(other)[key]
            if not (_has_data(theirs) if key in keys else _are_same(ours, theirs)):
                both = f"{describe(ours)} and {describe(theirs)}"
                raise _unlike(field_name(name, first, key), both)
    return first, keys


def field_name(name: str, sample: Any, key: Any) -> str:
    """Return what a refusal calls one field of a list's items."""
    is_indexed = isinstance(sample, (tuple, list, dict))
    return f"{name}[...]{f'[{key!r}]' if is_indexed else f'.{key}'}"


def _unlike(name: str, what: str) -> Unjoinable:
    return Unjoinable(
        f"{name} holds {what}. Where a list's length varies, its items may differ only in their "
        "tensors and numbers: use zeros for None, and an index for a string"
    )


def _fields(item: Any) -> dict[Any, Any]:
    return parts_of(item) or {}


def _has_data(value: Any, depth: int = 0) -> bool:
    if isinstance(value, (torch.Tensor, DynamicList)) or kind_of_number(value) or is_row(value):
        return True
    return depth < DEEPEST and any(_has_data(part, depth + 1) for part in _fields(value).values())


def _are_same(a: Any, b: Any, depth: int = 0) -> bool:
    if are_equal(a, b):
        return True
    pairs = ((part, _fields(b)[key]) for key, part in _fields(a).items())
    is_alike = depth < DEEPEST and have_same_parts(a, b)
    return is_alike and all(_are_same(*pair, depth + 1) for pair in pairs)
