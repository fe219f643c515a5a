"""Find the rules that make a replay fail."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

Fails = Callable[[frozenset[str]], bool]


def guilty(suspects: Sequence[str], fails: Fails) -> list[list[str]]:
    """Return each smallest set of suspects with which the replay fails. With none, it must pass."""
    fails = functools.cache(fails)
    groups, rest = [], list(suspects)
    while rest and fails(frozenset(rest)):
        groups.append(_smallest(rest, frozenset(), fails))
        rest = [name for name in rest if name not in groups[-1]]
    return groups


def _smallest(suspects: list[str], given: frozenset[str], fails: Fails) -> list[str]:
    """Halve the suspects. If neither half fails alone, search each with the other one on."""
    if len(suspects) == 1:
        return suspects
    left, right = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
    for half in (left, right):
        if fails(given.union(half)):
            return _smallest(half, given, fails)
    needed = _smallest(left, given.union(right), fails)
    return needed + _smallest(right, given.union(needed), fails)
