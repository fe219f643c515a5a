"""Work out the phases, slots and dynamic axes of a model's state from the values that it took."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from mmrewrite.capture.control_flow.runtime.sequences import DTYPES
from mmrewrite.capture.state.layout import Phase, Slot, Unforeseen
from mmrewrite.capture.state.places import form_of, kind_of
from mmrewrite.checking.state.observing import Observation

MOST_PHASES = 33
SELECTOR = "phase"

History = Sequence[Sequence[Observation]]  # for each stream, the state after each call


class Inference:
    """`held` axes keep their size in a stream. What is at a path in `free` gets a slot of its own.

    Raises `Unforeseen` if the state takes more than `MOST_PHASES` structures.
    """

    def __init__(
        self, initial: Observation, history: History, held: Collection[str], free: Collection[str]
    ):
        self.initial, self._held, self._free = initial, held, free
        self.later = [each for stream in history for each in stream]
        self._all = [initial, *self.later]
        self._steps = [pair for s in history for pair in zip([initial, *s], s, strict=False)]
        self._numbers: dict[str, set[float]] = {}
        for each in self._all:
            for path, leaf in each.leaves.items():
                if kind_of(leaf) and path not in free:
                    self._numbers.setdefault(path, set()).add(leaf)
        self._forms = {
            each: frozenset((path, form_of(leaf)) for path, leaf in each.leaves.items())
            for each in self._all
        }
        self.phases, self.phase_of = self._find_phases()
        self.slots = self._with_counts(list(self._find_slots()))
        self.selector = self._add_selector() if len(self.phases) > 1 else None

    def counters(self) -> list[int]:
        """Return the slots of integers that only go up, and that no size depends on."""

        def goes_up(slot: Slot) -> bool:
            pairs = [[slot.leaf_in(each.leaves) for each in step] for step in self._steps]
            steps = [b - a for a, b in pairs if a is not None and b is not None]
            return bool(steps) and min(steps) >= 0 and steps.count(0) < len(steps) / 2

        numbers = [n for n, slot in enumerate(self.slots) if slot.kind is int and not slot.counts]
        return [number for number in numbers if goes_up(self.slots[number])]

    def _find_phases(self) -> tuple[list[Phase], dict[Observation, int]]:
        """Flags, and if need be small counters, are part of a phase if they decide the next."""
        flags = [p for p, seen in self._numbers.items() if {*map(kind_of, seen)} == {bool}]
        small = [p for p, seen in self._numbers.items() if len(seen) <= MOST_PHASES]
        choices = [(paths, self._numbered(paths)) for paths in (flags, [], small)]
        paths, numbers = next((c for c in choices if self._is_regular(c[1])), choices[1])
        if max(numbers.values()) >= MOST_PHASES:
            forms = set(self._forms.values())
            varying = frozenset.union(*forms) - frozenset.intersection(*forms)
            raise Unforeseen({path for path, _ in varying})
        lasting = {numbers[a] for a, b in self._steps if numbers[a] == numbers[b]}
        phases = []
        for number in range(max(numbers.values()) + 1):
            members = [each for each in self._all if numbers[each] == number]
            fixed = {
                path
                for path, leaf in members[0].leaves.items()
                if kind_of(leaf) and path in self._numbers
                if path in paths
                or len(self._numbers[path]) == 1
                or (number not in lasting and _is_constant(m.leaves[path] for m in members))
            }
            phases.append(Phase(members[0].values, fixed, number))
        return phases, numbers

    def _numbered(self, paths: Sequence[str]) -> dict[Observation, int]:
        """Number the observations by their structure and by the values at `paths`."""
        keys: dict[Hashable, int] = {}
        return {
            each: keys.setdefault(
                (self._forms[each], *(_number(each.leaves.get(path)) for path in paths)), len(keys)
            )
            for each in self._all
        }

    def _is_regular(self, numbers: dict[Observation, int]) -> bool:
        moves = {(numbers[before], numbers[after]) for before, after in self._steps}
        return len(moves) == len(dict(moves)) and max(numbers.values()) < MOST_PHASES

    def _find_slots(self) -> Iterator[Slot]:
        """What only the initial state holds needs no slot, and nor does a number that is fixed."""
        found: dict[tuple[str, Hashable], list[Observation]] = {}
        for each in self.later:
            for path, leaf in each.leaves.items():
                if kind_of(leaf) or isinstance(leaf, torch.Tensor):
                    found.setdefault((path, form_of(leaf)), []).append(each)
        names: list[str] = []
        shared: dict[Hashable, Slot] = {}
        axes: dict[Hashable, str] = {}
        for (path, form), seen in found.items():
            is_initial = path in self.initial.leaves and form_of(self.initial.leaves[path]) == form
            seen = [self.initial, *seen] if is_initial else seen
            leaves = [each.leaves[path] for each in seen]
            if all(path in self.phases[self.phase_of[each]].fixed for each in seen):
                continue
            names.append(name := _unused(path, names))
            if kind_of(leaves[0]):
                kind = next(k for k in (float, int, bool) if k in map(kind_of, leaves))
                shared[path, form] = Slot(name, (path,), DTYPES[kind], kind=kind)
            elif (key := path if path in self._free else (*map(id, leaves),)) in shared:
                shared[key] = replace(shared[key], paths=(*shared[key].paths, path))
            else:
                shape = [self._size(name, path, n, seen, axes) for n in range(leaves[0].dim())]
                shared[key] = Slot(name, (path,), leaves[0].dtype, tuple(shape))
        yield from shared.values()

    def _size(
        self, name: str, path: str, dim: int, seen: list[Observation], axes: dict[Hashable, str]
    ) -> int | str:
        """A size is fixed, that of a held axis, or an axis of its own. Equal ones are one axis."""
        sizes: dict[Observation, int] = {each: each.leaves[path].shape[dim] for each in seen}
        if len(set(sizes.values())) == 1:
            return sizes[seen[0]]
        for axis in sorted(self._held):  # an initial size of 1 is broadcast
            if all(n == (each.sizes or {axis: 1})[axis] for each, n in sizes.items()):
                return axis
        own = re.sub(r"\W", "_", f"state_{name}_axis_{dim}")
        return axes.setdefault(tuple(sizes.items()), _unused(own, axes.values()))

    def _with_counts(self, slots: list[Slot]) -> list[Slot]:
        """Note each integer that always equals the length of a cache."""
        lengths = [
            (number, dim)
            for number, slot in enumerate(slots)
            for dim, size in enumerate(slot.shape)
            if isinstance(size, str) and size not in self._held
        ]

        def equals(slot: Slot, number: int, dim: int) -> bool:
            pairs = [(slot.leaf_in(o.leaves), slots[number].leaf_in(o.leaves)) for o in self.later]
            known = [n == t.shape[dim] for n, t in pairs if n is not None and t is not None]
            return bool(known) and all(known)

        return [
            replace(slot, counts=next((at for at in lengths if equals(slot, *at)), None))
            if slot.kind is int
            else slot
            for slot in slots
        ]

    def _add_selector(self) -> int:
        """A flag or counter of the model's own serves, if it tells the phases apart."""
        slot = None
        for path in self.phases[0].fixed:
            tags = [p.leaves[path] for p in self.phases if path in p.fixed]
            is_taken = any(path in other.paths for other in self.slots)
            kinds = set(map(kind_of, tags))
            if len(set(tags)) == len(self.phases) and kinds == {bool} and not is_taken:
                self.phases = [replace(p, tag=int(p.leaves[path])) for p in self.phases]
                slot = Slot(path, (path,), torch.bool, kind=bool)
                break
        name = _unused(SELECTOR, [other.name for other in self.slots])
        self.slots.append(slot or Slot(name, (name,), torch.int64, kind=int))
        return len(self.slots) - 1


def _is_constant(numbers: Iterable[float]) -> bool:
    """An infinity, as where a maximum starts, is better left an input: sympy can't work with it."""
    seen = set(numbers)
    return len(seen) == 1 and math.isfinite(seen.pop())


def _number(leaf: object) -> object:
    return leaf if kind_of(leaf) else None


def _unused(name: str, taken: Collection[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name
