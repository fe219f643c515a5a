"""A form is what two Python values have in common, with tensors for what they differ in.

`pack` takes a value of that form apart inside a region, and `unpack` builds one from the results.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from mmrewrite.capture.control_flow.runtime.conditions import as_flag, as_tensor
from mmrewrite.capture.control_flow.runtime.memory import UNSET
from mmrewrite.capture.control_flow.runtime.sequences import DTYPES, Rows, gathered, lengths_of
from mmrewrite.capture.control_flow.runtime.session import session
from mmrewrite.rewriters.module_state import attributes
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
    """A tensor, or a number that stands for one."""

    def pack(self, value: Any) -> list[Any]:
        return [value if isinstance(value, torch.Tensor) else Fill(0 if value is UNSET else value)]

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

    dtype: torch.dtype
    numbers: bool
    axis: int | None

    def pack(self, value: Any) -> list[Any]:
        items = [] if value is UNSET else value
        if not isinstance(items, Rows) and not items:
            return [Fill(empty=0)] if self.axis is None else [Fill(empty=self.axis), Fill(empty=0)]
        data, recording = gathered(items, self.axis, self.dtype), session().recording
        held = [items.data, *items.tail] if isinstance(items, Rows) else items
        recording.aliases.add(recording.last_node(), [[item] for item in held], [data])
        return [data] if self.axis is None else [data, lengths_of(items, self.axis)]

    def unpack(self, tensors: Iterator[torch.Tensor]) -> Any:
        data = next(tensors)
        return Rows(data, self.numbers, self.axis, None if self.axis is None else next(tensors))


@dataclass
class Nested(Form):
    """A tuple, list, dict or object like `sample`, with a form for each of its parts."""

    sample: Any = field(compare=False)
    forms: dict[Any, Form]

    def pack(self, value: Any) -> list[Any]:
        parts = {} if value is UNSET else parts_of(value) or {}
        return [t for key, form in self.forms.items() for t in form.pack(parts.get(key, UNSET))]

    def unpack(self, tensors: Iterator[torch.Tensor]) -> Any:
        parts = {key: form.unpack(tensors) for key, form in self.forms.items()}
        sample = self.sample
        if isinstance(sample, (tuple, list)):
            return getattr(type(sample), "_make", type(sample))(list(parts.values()))
        result = copy.copy(sample)
        table = result if isinstance(sample, dict) else vars(result)
        for key, part in parts.items():
            table[key] = part
        return result


def parts_of(value: Any) -> dict[Any, Any] | None:
    """Return the items or attributes of a container or plain object, or else None."""
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value.items())
    return None if isinstance(value, torch.nn.Module) else attributes(value)
