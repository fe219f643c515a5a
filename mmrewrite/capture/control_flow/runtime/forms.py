"""A form is what two Python values have in common, with tensors for what they differ in.

`pack` takes a value of that form apart inside a region, and `unpack` builds one from the results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from mmrewrite.capture.control_flow.runtime.conditions import as_flag, as_tensor
from mmrewrite.capture.control_flow.runtime.records import Records, column
from mmrewrite.capture.control_flow.runtime.rows import (
    Rows,
    RowType,
    has_elements,
    lengths_of,
    stored_as,
)
from mmrewrite.capture.control_flow.runtime.sequences import DTYPES
from mmrewrite.capture.control_flow.runtime.session import session
from mmrewrite.capture.control_flow.runtime.values import UNSET, parts_of, rebuilt
from mmrewrite.capture.control_flow.runtime.variant import Variant, options_of
from mmrewrite.torch_compat.export_program import assume


class Fill(NamedTuple):
    """A tensor that is all `value`, in the shape of its counterpart.

    It stands for a number that is added to tensors, or for no value. `empty` is an axis of size 0.
    """

    value: Any = 0
    empty: int | None = None


class Form:
    """The structure of a value that crosses the edge of a subgraph."""

    def pack(self, value: Any) -> list[Any]:
        """Return the tensors, or `Fill`s, that carry `value`."""
        return []

    def unpack(self, tensors: Iterator[torch.Tensor]) -> Any:
        """Rebuild a value from the next of `tensors`."""
        raise NotImplementedError


@dataclass(eq=False)
class Fixed(Form):
    """A value that is the same on every path."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed)  # within one loop, a value that is fixed stays what it was

    def unpack(self, tensors: Iterator[torch.Tensor]) -> Any:
        return self.value


@dataclass
class Computed(Form):
    """A number that needs no subgraph, since a formula gives it for both sides."""

    compute: Callable[[], Any]

    def unpack(self, tensors: Iterator[torch.Tensor]) -> Any:
        return self.compute()


@dataclass
class Tensor(Form):
    """A tensor, or a number that stands for one. An empty tensor is cast to `dtype`, if given."""

    dtype: torch.dtype | None = field(default=None, compare=False)

    def pack(self, value: Any) -> list[Any]:
        if not isinstance(value, torch.Tensor):
            return [Fill(0 if value is UNSET else value)]
        return [as_tensor(value, self.dtype or value.dtype)]

    def unpack(self, tensors: Iterator[torch.Tensor]) -> Any:
        return next(tensors)


@dataclass
class Number(Form):
    """A Python number of type `kind`, within bounds if any are known."""

    kind: type
    low: int | None = None
    high: int | None = None

    def pack(self, value: Any) -> list[Any]:
        return [as_tensor(self.low or 0 if value is UNSET else value, DTYPES[self.kind])]

    def unpack(self, tensors: Iterator[torch.Tensor]) -> Any:
        if self.kind is bool:
            return as_flag(next(tensors))
        number = next(tensors).item()
        if self.low is not None:
            assume(number >= self.low)
        if self.high is not None:
            assume(number <= self.high)
        return number


@dataclass
class Growing(Form):
    """A list of dynamic length, as `Rows` holds it."""

    kind: RowType

    def pack(self, value: Any) -> list[Any]:
        items, axis = _watched(value), self.kind.axis
        if not isinstance(items, Rows) and not items:
            return [Fill(empty=0)] if axis is None else [Fill(empty=axis), Fill(empty=0)]
        if not has_elements(items) and self.kind.rank > 1:
            return [Fill(empty=0), lengths_of([items], 0)]
        rows = stored_as([items], self.kind)
        return [rows.data] if axis is None else [rows.data, rows.lengths]

    def unpack(self, tensors: Iterator[torch.Tensor]) -> Any:
        data, kind = next(tensors), self.kind
        lengths = None if kind.axis is None else next(tensors)
        return Rows(data, kind.numbers, kind.axis, lengths, kind.nested)


@dataclass
class Columns(Form):
    """A list of dynamic length whose items are like `sample`, with a form for each field."""

    sample: Any = field(compare=False)
    forms: dict[Any, Form]

    def pack(self, value: Any) -> list[Any]:
        items = _watched(value)
        return [t for key, form in self.forms.items() for t in form.pack(column(items, key))]

    def unpack(self, tensors: Iterator[torch.Tensor]) -> Any:
        return Records(self.sample, {key: form.unpack(tensors) for key, form in self.forms.items()})


def _watched(value: Any) -> Any:
    """Return a list that is about to be stored, after which its items may not change."""
    items = [] if value is UNSET else value
    for item in getattr(items, "tail", items):
        session().read_only.add(item)
    return items


@dataclass
class Either(Form):
    """A `Variant`. Each of `options` is the form of a condition, and that of its value.

    `place(value)` is the number of the option that a value belongs to.
    """

    options: list[tuple[Form, Form]]
    place: Callable[[Any], int] = field(compare=False)

    def pack(self, value: Any) -> list[Any]:
        found = {self.place(option[1]): option for option in options_of(value)}
        return [
            tensor
            for number, pair in enumerate(self.options)
            for form, part in zip(pair, found.get(number, (False, UNSET)), strict=True)
            for tensor in form.pack(part)
        ]

    def unpack(self, tensors: Iterator[torch.Tensor]) -> Any:
        options = [(a.unpack(tensors), b.unpack(tensors)) for a, b in self.options]
        return Variant(options, session().recording.marker())


@dataclass
class Nested(Form):
    """A tuple, list, dict or object like `sample`, with a form for each of its parts."""

    sample: Any = field(compare=False)
    forms: dict[Any, Form]

    def pack(self, value: Any) -> list[Any]:
        parts = {} if value is UNSET else parts_of(value) or {}
        return [t for key, form in self.forms.items() for t in form.pack(parts.get(key, UNSET))]

    def unpack(self, tensors: Iterator[torch.Tensor]) -> Any:
        return rebuilt(self.sample, {key: form.unpack(tensors) for key, form in self.forms.items()})
