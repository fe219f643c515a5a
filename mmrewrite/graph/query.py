"""The result of a search."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from mmrewrite.graph.errors import GraphError

Found = TypeVar("Found")
_SHOWN = 5


class Query(Generic[Found]):
    """The matches of a search, in the order of the graph. `as_list` and `as_count` read them."""

    def __init__(self, found: Iterable[Found], wanted: str, hint: Callable[[], str] = str):
        """`wanted` names what was searched for, and `hint` says what there is instead."""
        self._found, self._wanted, self._hint = list(found), wanted, hint

    def as_list(self) -> list[Found]:
        return list(self._found)

    def as_count(self) -> int:
        return len(self._found)

    def as_unique(self) -> Found:
        """Return the only match, or raise `GraphError` if there are more or none."""
        if not self._found:
            raise GraphError(f"The graph has no {self._wanted}.{self._hint()}")
        if len(self._found) > 1:
            shown = "".join(f"\n    {item!r}" for item in self._found[:_SHOWN])
            raise GraphError(
                f"The graph has {len(self._found)} matches for {self._wanted}, not one. "
                f"Choose from as_list(), or search a submodule's graph. The first are:{shown}"
            )
        return self._found[0]

    def __iter__(self) -> Iterator[Found]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)
