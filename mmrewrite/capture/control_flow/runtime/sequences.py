"""Sequences whose length is symbolic. Insisting on a plain length makes it an assumption."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mmrewrite.capture.control_flow.subgraphs.regions import Unsupported

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}  # of Python's numbers
_KINDS = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}


def kind_of_number(value: Any) -> type | None:
    """Return bool, int or float for a plain or symbolic number, and None for anything else."""
    kind = _KINDS.get(type(value), type(value))
    return kind if kind in DTYPES else None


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
            raise Unsupported("this sequence of dynamic length can only be looped over")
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

    def __repr__(self) -> str:
        return f"<a list of {self.count_of()} items>"


def _refuse(name: str) -> Callable[..., Any]:
    def method(self: Steps, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported(f"a list of dynamic length doesn't support {name.strip('_')}")

    return method


_UNSUPPORTED = """append clear copy count extend index insert pop remove reverse sort __add__
__radd__ __iadd__ __mul__ __rmul__ __imul__ __contains__ __setitem__ __delitem__ __eq__ __ne__"""
for _name in _UNSUPPORTED.split():
    setattr(Steps, _name, _refuse(_name))


class Rows(Steps):
    """A list of tensors or numbers that may grow: those in `data`, then those in `tail`.

    `data` has them stacked. If they differ in size along `axis`, it has them concatenated along
    that, and `lengths` has their sizes there.
    """

    def __init__(
        self, data: Any, numbers: bool = False, axis: int | None = None, lengths: Any = None
    ):
        self.data, self.numbers, self.axis, self.lengths = data, numbers, axis, lengths
        self.tail: tuple[Any, ...] = ()

    def count_of(self) -> Any:
        return (self.data if self.axis is None else self.lengths).shape[0] + len(self.tail)

    def at(self, position: Any) -> Any:
        if self.axis is not None:
            lengths = lengths_of(self, self.axis)
            start, data = lengths.cumsum(0) - lengths, gathered(self, self.axis, self.data.dtype)
            rows = torch.arange(lengths[position].item()) + start[position]
            return data.index_select(self.axis, rows)
        row = self.as_tensor()[position]
        return row.tolist() if self.numbers and row.ndim else row.item() if self.numbers else row

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) and -len(self.tail) <= index < 0:
            return self.tail[index]
        return super().__getitem__(index)

    def selected(self, positions: torch.Tensor) -> Steps:
        if self.axis is not None:
            return Steps(positions.shape[0], lambda n: self.at(positions[n].item()))
        return Rows(self.as_tensor()[positions], self.numbers)

    def as_tensor(self) -> torch.Tensor:
        """Return the items stacked. Their sizes are equal if the model goes on to stack them."""
        if self.axis is None:
            return gathered(self, None, self.data.dtype)
        return self.padded(0)

    def padded(self, value: Any) -> torch.Tensor:
        """Stack the items, each filled up to the longest with `value`."""
        if self.axis is None:
            return self.as_tensor()
        data = gathered(self, self.axis, self.data.dtype).movedim(self.axis, 0)
        lengths = lengths_of(self, self.axis)
        places = torch.arange(torch.cat([lengths, lengths.new_zeros(1)]).max().item())
        rows = (lengths.cumsum(0) - lengths)[:, None] + places
        rows = torch.where(places < lengths[:, None], rows, data.shape[0])
        data = torch.cat([data, data.new_full((1, *data.shape[1:]), value)])
        return data[rows].movedim(1, self.axis + 1)

    def concatenated(self, dim: int) -> torch.Tensor:
        """Return the items concatenated along `dim`."""
        dim %= self.data.ndim - (self.axis is None)
        if dim == self.axis:
            return gathered(self, dim, self.data.dtype)
        return _side_by_side(self.as_tensor(), dim)

    def copy(self) -> Rows:
        twin = Rows(self.data)
        vars(twin).update(vars(self))
        return twin

    def append(self, item: Any) -> None:
        self.tail += (item,)

    def extend(self, items: Any) -> None:
        if not isinstance(items, Rows):
            self.tail += tuple(items)
            return
        axis, dtype = items.axis if self.axis is None else self.axis, self.data.dtype
        parts = [gathered(part, axis, dtype) for part in (self, items)]
        if axis is not None:
            self.lengths = torch.cat([lengths_of(part, axis) for part in (self, items)])
        self.data, self.axis, self.tail = torch.cat(parts, axis or 0), axis, ()

    def insert(self, position: Any, item: Any) -> None:
        if not isinstance(position, int) or position:
            raise Unsupported("a list of dynamic length can grow only at its ends")
        vars(self).update(vars([item] + self))  # noqa: RUF005

    def reverse(self) -> None:
        if self.axis is not None:
            raise Unsupported(
                "a list of tensors that may differ in size can't be reversed in place"
            )
        vars(self).update(vars(self[::-1]))

    def __add__(self, items: Any) -> Rows:  # type: ignore[override]
        return self.copy().__iadd__(items)

    def __iadd__(self, items: Any) -> Rows:  # type: ignore[override]
        self.extend(items)
        return self

    def __radd__(self, items: Any) -> Rows:
        if not items:
            return self.copy()
        first = gathered(items, self.axis, self.data.dtype)
        lengths = None if self.axis is None else lengths_of(items, self.axis)
        return Rows(first, self.numbers, self.axis, lengths) + self


def gathered(items: Any, axis: int | None, dtype: torch.dtype) -> torch.Tensor:
    """Stack a list that isn't empty, or concatenate it along `axis`, in `dtype` or a wider one."""
    parts = []
    if isinstance(items, Rows):
        if items.axis not in (None, axis):
            raise Unsupported("this list's tensors may differ in size along more than one axis")
        parts.append(items.data if items.axis == axis else _side_by_side(items.data, axis or 0))
        items = items.tail
    for item in items:
        if kind := kind_of_number(item):
            item = torch.scalar_tensor(item, dtype=_holding(kind, dtype))
        parts.append(item.unsqueeze(0) if axis is None else item)
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts), dtype)
    parts = [part if part.dtype is dtype else part.to(dtype) for part in parts]
    return torch.cat(parts, axis or 0) if len(parts) > 1 else parts[0]


def _holding(kind: type, dtype: torch.dtype) -> torch.dtype:
    """`dtype`, unless it is of a lower kind than the number."""
    return dtype if torch.can_cast(DTYPES[kind], dtype) else DTYPES[kind]


def lengths_of(items: Any, axis: int) -> torch.Tensor:
    """The sizes along `axis` of the tensors in a list that isn't empty."""
    parts = []
    if isinstance(items, Rows):
        if items.axis is None:
            count, *shape = items.data.shape
            parts.append(torch.full((count,), shape[axis], dtype=torch.int64))
        else:
            parts.append(items.lengths)
        items = items.tail
    parts += [torch.full((1,), item.shape[axis], dtype=torch.int64) for item in items]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _side_by_side(stacked: torch.Tensor, dim: int) -> torch.Tensor:
    count, *shape = stacked.shape
    shape[dim] = count * shape[dim]
    return stacked.movedim(0, dim).reshape(shape)


def is_dynamic(count: Any) -> bool:
    """Whether a length is symbolic."""
    return not isinstance(count, int)


def steps_of(iterable: Any) -> Steps | None:
    """Return a tensor, range or `Steps` as `Steps`, and None for any other iterable."""
    if isinstance(iterable, Steps):
        return iterable
    if isinstance(iterable, torch.Tensor) and iterable.ndim:
        return Rows(iterable)
    if isinstance(iterable, range):
        return Steps(len(iterable), lambda n: iterable.start + n * iterable.step)
    return None
