"""Sequences whose length is symbolic. Insisting on a plain length makes it an assumption."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mmrewrite.capture.control_flow.subgraphs.regions import Unsupported

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}  # of Python's numbers
_KINDS = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}
ONLY_LOOPED = (
    "this sequence of dynamic length can only be looped over. "
    "Make a list of it with a comprehension"
)


def kind_of_number(value: Any) -> type | None:
    """Return bool, int or float for a plain or symbolic number, and None for anything else."""
    kind = _KINDS.get(type(value), type(value))
    return kind if kind in DTYPES else None


class _Unhashable(Unsupported, TypeError):
    """Code that tries whether a value can be hashed expects a `TypeError`."""


class Steps(list[Any]):
    """`count` items, each made from its position by `item`. With no count, there is no end.

    It is a list only so that torch takes it for one. `stacked()` is all the items as one tensor.
    """

    def __init__(
        self,
        count: Any,
        item: Callable[[Any], Any],
        stacked: Callable[[], torch.Tensor] | None = None,
    ):
        self._count, self._item, self._stacked = count, item, stacked

    def count_of(self) -> Any:
        """Return the length, which may be symbolic."""
        return self._count

    def at(self, position: Any) -> Any:
        """Return the item at a position, which may be symbolic."""
        return self._item(position)

    def as_tensor(self) -> torch.Tensor:
        """Return the items stacked, or raise `Unsupported`."""
        if self._stacked is None:
            raise Unsupported(ONLY_LOOPED)
        return self._stacked()

    def __len__(self) -> int:
        return operator.index(self.count_of())

    def __bool__(self) -> bool:
        return bool(self.count_of() > 0)

    def __iter__(self) -> Iterator[Any]:
        return (self.at(position) for position in range(len(self)))

    def __reversed__(self) -> Iterator[Any]:
        return iter(self[::-1])

    def __getitem__(self, index: Any) -> Any:
        count = self.count_of()
        if not isinstance(index, slice):
            index = index.item() if isinstance(index, torch.Tensor) else index
            return self.at(count + index if isinstance(index, int) and index < 0 else index)
        if index == slice(None, None, -1):
            return self.selected(torch.arange(count - 1, -1, -1))
        return self.selected(torch.arange(count)[index])

    def selected(self, positions: torch.Tensor) -> Steps:
        """Return the items at `positions`."""
        stacked = None if self._stacked is None else lambda: self.as_tensor()[positions]
        return Steps(positions.shape[0], lambda n: self.at(positions[n].item()), stacked)

    def __hash__(self) -> int:  # type: ignore[override]
        raise _Unhashable(
            "a sequence of dynamic length can't be a key of a dict or an item of a set. "
            "Keep a list of (key, value) pairs, and compare the keys with `==`"
        )

    def __repr__(self) -> str:
        return f"<a list of {self.count_of()} items>"


def _refuse(name: str) -> Callable[..., Any]:
    def method(self: Steps, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported(
            f"a list of dynamic length doesn't support {name.strip('_')} here. "
            "Write it as a loop or a comprehension over the list"
        )

    return method


_UNSUPPORTED = """append clear copy count extend index insert pop remove reverse sort __add__
__radd__ __iadd__ __mul__ __rmul__ __imul__ __contains__ __setitem__ __delitem__ __eq__ __ne__
__lt__ __le__ __gt__ __ge__"""
for _name in _UNSUPPORTED.split():
    setattr(Steps, _name, _refuse(_name))


def is_dynamic(count: Any) -> bool:
    """Whether a length is symbolic."""
    return not isinstance(count, int)
