"""A list of dynamic length whose items are tensors, numbers or lists of these, as one tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from mmrewrite.capture.control_flow.runtime.conditions import as_flag
from mmrewrite.capture.control_flow.runtime.dynamic_list import DynamicList
from mmrewrite.capture.control_flow.runtime.sequences import (
    DTYPES,
    Steps,
    is_dynamic,
    kind_of_number,
)
from mmrewrite.capture.control_flow.runtime.session import Unjoinable, session
from mmrewrite.capture.control_flow.runtime.values import describe
from mmrewrite.capture.control_flow.subgraphs.regions import meta_of
from mmrewrite.capture.control_flow.subgraphs.size_facts import Expr, expr_of


class RowType(NamedTuple):
    """What the items of a list have in common. Their sizes may differ along `axis`.

    They stand for Python's `numbers`, or else for tensors. If `nested`, each is a list of those.
    """

    dtype: torch.dtype
    rank: int
    numbers: bool
    nested: bool
    axis: int | None


class Rows(DynamicList):
    """`data` has the stored items stacked.

    If they differ in size along `axis`, it has them concatenated along that, and `lengths` has
    their sizes there. `numbers` and `nested` are as in `RowType`.
    """

    def __init__(
        self,
        data: Any,
        numbers: bool = False,
        axis: int | None = None,
        lengths: Any = None,
        nested: bool = False,
    ):
        self.data, self.numbers, self.axis, self.lengths = data, numbers, axis, lengths
        self.nested, self.tail = nested, ()

    def stored_count(self) -> Any:
        return (self.data if self.axis is None else self.lengths).shape[0]

    @classmethod
    def of(cls, lists: Sequence[Any], name: str = "a list") -> Rows:
        return stored_as(lists, row_type(lists, name))

    def stored_at(self, position: Any) -> Any:
        if self.axis is None:
            row = self.data[position]
        else:
            start = (self.lengths.cumsum(0) - self.lengths)[position]
            places = torch.arange(self.lengths[position].item()) + start
            row = self._copied(self.data.index_select(self.axis, places))
        item = self._item(row)
        if self.nested:
            session().read_only.add(item)
        return item

    def _item(self, row: torch.Tensor) -> Any:
        if self.numbers and not row.ndim:
            return as_flag(row) if row.dtype is torch.bool else row.item()
        if not (self.numbers or self.nested):
            return row
        items = Rows(row, self.numbers)
        return items if is_dynamic(row.shape[0]) else [*items]

    def stored_selection(self, positions: torch.Tensor) -> Rows:
        if self.axis is None:
            return Rows(self._copied(self.data[positions]), self.numbers, nested=self.nested)
        lengths = self.lengths[positions]
        places, is_real = _places((self.lengths.cumsum(0) - self.lengths)[positions], lengths)
        data = self._copied(self.data.index_select(self.axis, places[is_real]))
        return Rows(data, self.numbers, self.axis, lengths, self.nested)

    def _copied(self, part: torch.Tensor) -> torch.Tensor:
        return _copy_of([self.data], part)

    def as_tensor(self) -> torch.Tensor:
        """Return the items stacked. Their sizes are equal if the model goes on to stack them."""
        if self.axis is None:
            return gathered([self], None, self.data.dtype)
        return self.padded(0)

    def padded(self, value: Any) -> torch.Tensor:
        """Stack the items, each filled up to the longest with `value`."""
        rows = self.stored()
        if rows.axis is None:
            return rows.data  # type: ignore[no-any-return]
        data = rows.data.movedim(rows.axis, 0)
        places, is_real = _places(rows.lengths.cumsum(0) - rows.lengths, rows.lengths)
        places = torch.where(is_real, places, data.shape[0])
        data = torch.cat([data, data.new_full((1, *data.shape[1:]), value)])
        return data[places].movedim(1, rows.axis + 1)

    def concatenated(self, dim: int) -> torch.Tensor:
        """Return the items concatenated along `dim`."""
        dim %= self.data.ndim - (self.axis is None)
        if self.axis in (None, dim):
            return gathered([self], dim, self.data.dtype)
        return _side_by_side(self.as_tensor(), dim)


def _places(starts: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Count up from each start as far as the longest length, and mark what is within its own."""
    offsets = torch.arange(torch.cat([lengths, lengths.new_zeros(1)]).max().item())
    return starts[:, None] + offsets, offsets < lengths[:, None]


def _copy_of(sources: Sequence[Any], result: torch.Tensor) -> torch.Tensor:
    """Record that Python has one tensor where the graph has two, and return `result`."""
    recording = session().recording
    recording.aliases.add(recording.last_node(), [[item] for item in sources], [result])
    return result


def is_row(item: Any) -> bool:
    """Whether `item` is a tensor, a number, or a list of those with one type and shape."""
    if type(item) is not list:
        return isinstance(item, (Rows, torch.Tensor)) or kind_of_number(item) is not None
    if not all(isinstance(part, torch.Tensor) or kind_of_number(part) for part in item):
        return False
    metas = [meta for part in item for meta in _metas(part, "")]
    return len({(meta.dtype.is_floating_point, meta.dims) for meta in metas}) < 2


class _Meta(NamedTuple):
    dtype: torch.dtype
    dims: tuple[Expr, ...]
    numbers: bool
    nested: bool = False
    axis: int | None = None


def _metas(item: Any, name: str) -> Iterator[_Meta]:
    """Describe an item. A list is described once for each of its own items."""
    if kind := kind_of_number(item):
        yield _Meta(DTYPES[kind], (), True)
    elif isinstance(item, torch.Tensor):
        yield _Meta(item.dtype, meta_of(item).dims, False)
    elif isinstance(item, Rows) or type(item) is list:
        # As a formula, since a sum of symbolic numbers would be recorded outside their branch.
        stored, tail = (item.stored_count(), item.tail) if isinstance(item, Rows) else (0, item)
        count = expr_of(stored) + len(tail)
        for meta in _item_metas([item], name):
            if meta.axis is not None or (meta.nested and not meta.numbers):
                raise _unlike(name, "are lists of lists, or of tensors that differ in size")
            yield _Meta(meta.dtype, (count, *meta.dims), meta.numbers, True)
    else:
        raise _unlike(name, f"are tensors, numbers or lists, and one is {describe(item)}")


def _item_metas(lists: Sequence[Any], name: str) -> Iterator[_Meta]:
    for piece in _pieces(lists):
        if isinstance(piece, _Stored):
            rows = piece.rows
            dims = meta_of(rows.data).dims[rows.axis is None :]
            nested = rows.nested or (rows.numbers and bool(dims))
            yield _Meta(rows.data.dtype, dims, rows.numbers, nested, rows.axis)
        else:
            yield from _metas(piece, name)


def row_type(
    lists: Sequence[Any], name: str, is_kept: Callable[[Expr], bool] = lambda size: True
) -> RowType:
    """Return the type that suits all the items of `lists`, or raise `Unjoinable` about `name`.

    A size is taken to vary unless it `is_kept`.
    """
    metas = list(_item_metas(lists, name))
    if any(map(_is_empty, _pieces(lists))):
        like = metas[0] if metas else _Meta(torch.int64, (), True)
        metas.append(like._replace(dims=(sympy.Integer(0), *like.dims[1:]), nested=True, axis=0))
    dtypes = {meta.dtype for meta in metas if not meta.numbers}
    dtype = functools.reduce(torch.promote_types, dtypes or {meta.dtype for meta in metas})
    is_castable = all(torch.can_cast(meta.dtype, dtype) for meta in metas)
    if len(dtypes) > 1 or not is_castable or len({(len(m.dims), m.nested) for m in metas}) > 1:
        raise _unlike(name, "differ in dtype or in rank")
    axes = {meta.axis for meta in metas if meta.axis is not None}
    for axis, sizes in enumerate(zip(*(meta.dims for meta in metas), strict=True)):
        if len(set(sizes)) > 1 or not is_kept(sizes[0]):
            axes.add(axis)
    if len(axes) > 1 or (metas[0].nested and axes - {0}):
        raise _unlike(name, "vary in size along more than one axis")
    return RowType(dtype, len(metas[0].dims), not dtypes, metas[0].nested, min(axes, default=None))


def _unlike(name: str, how: str) -> Unjoinable:
    return Unjoinable(
        f"the items of {name} {how}. Where a list's length varies, give its items one dtype and "
        "rank, and pad them so that at most one axis varies"
    )


class _Stored(NamedTuple):
    """All the stored items of a list."""

    rows: Rows


def _pieces(lists: Sequence[Any]) -> Iterator[Any]:
    for items in lists:
        if isinstance(items, Rows):
            yield from (_Stored(items), *items.tail)
        elif isinstance(items, Steps):
            raise _unlike("a list", "are tensors or numbers on only one path")
        else:
            yield from items


def _is_empty(piece: Any) -> bool:
    return type(piece) is list and not piece


def has_elements(items: Any) -> bool:
    """Whether a list has more than empty lists in it."""
    return not all(map(_is_empty, _pieces([items])))


def stored_as(lists: Sequence[Any], kind: RowType) -> Rows:
    """Return one list with all the items of `lists`, of which there is at least one."""
    held = [p.rows.data if isinstance(p, _Stored) else p for p in _pieces(lists)]
    data = gathered(lists, kind.axis, kind.dtype)
    data = data if data.dtype is kind.dtype else data.to(kind.dtype)
    lengths = None if kind.axis is None else lengths_of(lists, kind.axis)
    return Rows(_copy_of(held, data), kind.numbers, kind.axis, lengths, kind.nested)


def gathered(lists: Sequence[Any], axis: int | None, dtype: torch.dtype) -> torch.Tensor:
    """Stack the items of `lists`, or concatenate them along `axis`, in `dtype` or a wider one."""
    parts = []
    for piece in _pieces(lists):
        if isinstance(piece, _Stored):
            rows = piece.rows
            parts.append(rows.data if rows.axis == axis else _side_by_side(rows.data, axis or 0))
        elif not _is_empty(piece):
            item = _as_row(piece, dtype)
            parts.append(item.unsqueeze(0) if axis is None else item)
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts), dtype)
    parts = [part if part.dtype is dtype else part.to(dtype) for part in parts]
    if not parts:
        return torch.zeros(0, dtype=dtype)
    return torch.cat(parts, axis or 0) if len(parts) > 1 else parts[0]


def _as_row(item: Any, dtype: torch.dtype) -> torch.Tensor:
    if kind := kind_of_number(item):
        fits = torch.can_cast(DTYPES[kind], dtype)
        return torch.scalar_tensor(item, dtype=dtype if fits else DTYPES[kind])
    return gathered([item], None, dtype) if isinstance(item, list) else item


def lengths_of(lists: Sequence[Any], axis: int) -> torch.Tensor:
    """Return the sizes along `axis` of the items of `lists`, of which there is at least one."""
    parts = []
    for piece in _pieces(lists):
        if isinstance(piece, _Stored) and piece.rows.axis is not None:
            parts.append(piece.rows.lengths)
            continue
        if isinstance(piece, _Stored):
            count, size = piece.rows.data.shape[0], piece.rows.data.shape[axis + 1]
        elif isinstance(piece, list):
            count, size = 1, piece.count_of() if isinstance(piece, Steps) else len(piece)
        else:
            count, size = 1, piece.shape[axis]
        parts.append(torch.full((count,), size, dtype=torch.int64))
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _side_by_side(stacked: torch.Tensor, dim: int) -> torch.Tensor:
    count, *shape = stacked.shape
    shape[dim] = count * shape[dim]
    return stacked.movedim(0, dim).reshape(shape)


def steps_of(iterable: Any) -> Steps | None:
    """Return a tensor, range or `Steps` as `Steps`, and None for any other iterable."""
    if isinstance(iterable, Steps):
        return iterable
    if isinstance(iterable, torch.Tensor) and iterable.ndim:
        return Rows(iterable)
    if isinstance(iterable, range):
        return Steps(len(iterable), lambda n: iterable.start + n * iterable.step)
    return None
