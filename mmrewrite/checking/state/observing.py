"""Find what a model changes and later reads, and record the values that this takes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from mmrewrite.capture.state.layout import Unforeseen, with_unread
from mmrewrite.capture.state.places import (
    Memory,
    Place,
    Values,
    is_within,
    kind_of,
    leaves_of,
    map_values,
)
from mmrewrite.checking.reference import Reference
from mmrewrite.checking.state.streams import Calls, Stream, agree
from mmrewrite.runtime.signature import Signature, Sizes


@dataclass(frozen=True, eq=False)
class Observation:
    """The state after a call at `sizes`. The initial state has no sizes."""

    values: Values
    leaves: dict[str, Any]
    sizes: Sizes | None = None

    @classmethod
    def of(cls, values: Values, sizes: Sizes | None = None, keep: bool = True) -> Observation:
        """Copy the tensors, or without `keep` only their shapes. One that is shared stays so."""
        copies: dict[int, torch.Tensor] = {}

        def copy(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            made = leaf.detach().clone() if keep else leaf.new_zeros(()).expand(leaf.shape)
            return copies.setdefault(id(leaf), made)

        values = map_values(values, copy)
        return cls(values, leaves_of(values), sizes)


def find_places(
    reference: Reference, streams: Collection[Calls], known: Collection[str]
) -> tuple[list[Place], list[Place]]:
    """Return the places that hold state, and those that the model only writes to.

    `known` are paths that a capture has shown to be state, though no stream may change them.
    """
    changed: dict[Place, None] = {}
    runs = [_noting_changes(reference, calls, changed) for calls in streams]
    memory = Memory(reference.model)
    unseen = [memory.place_of(n) for n in known if not any(is_within(n, p.name) for p in changed)]
    found = {place.name: place for place in (*changed, *unseen)}
    places = [p for n, p in found.items() if not any(o != n and is_within(n, o) for o in found)]
    unknown = [p for p in places if not any(is_within(name, p.name) for name in known)]
    scratch = _unread(reference, unknown, runs)
    scratch += [p for p in unseen if not any(map(_is_data, leaves_of(memory.read([p])).values()))]
    return sorted(set(places) - set(scratch), key=memory.order), scratch


def observe(
    reference: Reference, signature: Signature, calls: Calls, places: Sequence[Place], keep: bool
) -> tuple[Stream, list[Observation]]:
    """Run a stream, and return it with the state after each call."""
    memories: list[Memory] = []
    seen: list[Observation] = []

    def look(model: nn.Module, done: int) -> None:
        if done:
            sizes = signature.sizes_of(calls[done - 1])
            seen.append(Observation.of(memories[0].read(places), sizes, keep))
        else:
            memories.append(Memory(model))

    return Stream(reference, calls, look), seen


def _is_data(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) or kind_of(leaf) is not None


def _noting_changes(reference: Reference, calls: Calls, places: dict[Place, None]) -> Stream:
    memories, state = list[Memory](), reference.state

    def look(model: nn.Module, done: int) -> None:
        if done:
            arrays = map(memories[0].place_of, state.written_arrays())
            places.update(dict.fromkeys([*memories[0].changed(state.written()), *arrays]))
        else:
            memories.append(Memory(model))

    return Stream(reference, calls, look)


def _unread(reference: Reference, places: list[Place], streams: Sequence[Stream]) -> list[Place]:
    """Return the places whose values can be taken away before each call, to no effect."""
    memories: list[Memory] = []

    def hide(model: nn.Module, done: int) -> None:
        memories[:] = memories if done else [Memory(model)]
        with_unread(memories[0], places)

    def is_unaffected(stream: Stream) -> bool:
        try:
            other = Stream(reference, stream.calls, hide).outcome
        except Unforeseen:
            return False
        return bool(stream.outcome and other and agree(stream.outcome.outputs, other.outputs))

    if not places or all(map(is_unaffected, streams)):
        return list(places)
    middle = len(places) // 2
    halves = (places[:middle], places[middle:]) if middle else ()
    return [place for half in halves for place in _unread(reference, half, streams)]
