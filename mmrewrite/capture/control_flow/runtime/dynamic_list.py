"""The methods of `list`, for a list whose length is symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from mmrewrite.capture.control_flow.runtime.sequences import Steps
from mmrewrite.capture.control_flow.runtime.session import session
from mmrewrite.capture.control_flow.subgraphs.regions import Unsupported

Same = TypeVar("Same", bound="DynamicList")


class DynamicList(Steps):
    """Has the items that a subclass stores in tensors, and then those in `tail`, as they came."""

    tail: tuple[Any, ...]

    @classmethod
    def of(cls: type[Same], lists: Sequence[Any], name: str = "a list") -> Same:
        """Return a list that stores all the items of `lists`, or raise `Unjoinable` on `name`."""
        raise NotImplementedError

    def stored_count(self) -> Any:
        """Return how many items are stored."""
        raise NotImplementedError

    def stored_at(self, position: Any) -> Any:
        """Return one of the stored items."""
        raise NotImplementedError

    def stored_selection(self: Same, positions: torch.Tensor) -> Same:
        """Return a list of the stored items at `positions`."""
        raise NotImplementedError

    def stored(self: Same) -> Same:
        """Return this list with no tail."""
        return self.of([self]) if self.tail else self

    def count_of(self) -> Any:
        return self.stored_count() + len(self.tail)

    def at(self, position: Any) -> Any:
        return self.stored().stored_at(position)

    def selected(self: Same, positions: torch.Tensor) -> Same:
        return self.stored().stored_selection(positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) and -len(self.tail) <= index < 0:
            return self.tail[index]
        return super().__getitem__(index)

    def become(self, other: DynamicList) -> None:
        """Replace the items with those of `other`."""
        vars(self).update(vars(other))

    def copy(self: Same) -> Same:
        twin = list.__new__(type(self))
        twin.become(self)
        return twin

    __copy__ = copy

    def __deepcopy__(self: Same, memo: object) -> Same:
        return self.copy()  # its items can't change

    def append(self, item: Any) -> None:
        session().read_only.add(item)
        self.tail += (item,)

    def extend(self, items: Any) -> None:
        if isinstance(items, DynamicList):
            return self.become(self.of([self, items]))
        for item in items:
            self.append(item)
        return None

    def insert(self, position: Any, item: Any) -> None:
        self.become(self[:position] + [item] + self[position:])  # noqa: RUF005

    def reverse(self) -> None:
        self.become(self[::-1])

    def clear(self) -> None:
        self.become(self[:0])

    def pop(self, index: Any = -1) -> Any:
        item = self[index]
        del self[index]
        return item

    def __delitem__(self, index: Any) -> None:
        kept = torch.arange(self.count_of() - 1)
        self.become(self.selected(kept + (kept >= self._position(index))))

    def __setitem__(self, index: Any, item: Any) -> None:
        count = self.count_of()
        kept, longer = torch.arange(count), self + [item]  # noqa: RUF005
        self.become(longer.selected(torch.where(kept == self._position(index), count, kept)))

    def _position(self, index: Any) -> torch.Tensor:
        if isinstance(index, slice):
            raise Unsupported(
                "a slice of a list of dynamic length can't be assigned or deleted. "
                "Join the slices that stay with `+`"
            )
        index = index if torch.is_tensor(index) else torch.scalar_tensor(index, dtype=torch.int64)
        return torch.where(index < 0, index + self.count_of(), index)

    def __add__(self: Same, items: Any) -> Same:  # type: ignore[override]
        return self.copy().__iadd__(items)

    def __iadd__(self: Same, items: Any) -> Same:  # type: ignore[override]
        self.extend(items)
        return self

    def __radd__(self: Same, items: Any) -> Same:
        for item in items:
            session().read_only.add(item)
        return self.of([items, self]) if items else self.copy()
