"""Turn a model that keeps state into a function of its inputs and that state."""

from __future__ import annotations

import contextlib
import statistics
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from mmrewrite.capture.inputs import Function, Inputs
from mmrewrite.capture.locations import at
from mmrewrite.capture.signature import name_of, to_file
from mmrewrite.capture.state.layout import Slot, StateLayout, Unforeseen
from mmrewrite.capture.state.places import Memory, Place, is_within, kind_of, map_values
from mmrewrite.checking.reference import Outcome, Reference, Tensors
from mmrewrite.checking.state.inference import MOST_PHASES, History, Inference
from mmrewrite.checking.state.lines import line_of_change
from mmrewrite.checking.state.observing import Observation, find_places, observe
from mmrewrite.checking.state.streams import EXAMPLE, StreamMaker, Streams, agree
from mmrewrite.core.progress import report_progress
from mmrewrite.errors import ExportError
from mmrewrite.runtime.axes import Axis
from mmrewrite.runtime.signature import Signature, TensorSpec


@dataclass(frozen=True, eq=False)
class ModelWithState:
    """A model's state, as streams of calls showed it. `model` runs the unwrapped model.

    `specs` and `axes` describe the state's inputs. `initial` has a size of 1 on a held axis, and
    `example` is a state that a few calls like the example lead to. `largest` has the greatest size
    that each of `axes` reached, and `seconds` is the time of one call.
    """

    model: Reference
    layout: StateLayout
    streams: Streams
    specs: tuple[TensorSpec, ...]
    axes: Mapping[str, Axis]
    initial: Tensors
    example: Tensors
    largest: Mapping[str, int]
    seconds: float
    counters: Sequence[int]  # the slots with an integer that only goes up
    starts_apart: bool  # the initial state has a structure of its own

    def reference(self, tensors: Tensors) -> Reference:
        """Return the reference for single calls on `tensors`, which end with a state."""
        return _as_function(self.model, self.layout, tensors)

    def refusal(self, names: Collection[str], text: str) -> str:
        """Fill the two gaps of `text` with these paths, and the line that changes one."""
        places = [*self.layout.places, *self.layout.scratch]
        return _refusal(self.model, self.streams, places, names, text)


def discover(
    model: Reference,
    signature: Signature,
    example: Tensors,
    check_inputs: Mapping[str, Tensors],
    integer_bits: int,
    has_branches: bool,
    known: Collection[str],
) -> ModelWithState:
    """Run streams through the model. `known` are paths that must be carried, whatever those show.

    `has_branches` says that the backend has an If. Raises `ExportError` if no fixed set of tensors
    can hold the state.
    """
    report_progress("Finding the model's state")
    streams = StreamMaker(model, signature, example, integer_bits).make(check_inputs, has_branches)
    places, scratch = find_places(model, streams.named.values(), known)
    runs = [observe(model, signature, c, places, n == EXAMPLE) for n, c in streams.named.items()]
    history, memory = [seen for _, seen in runs], Memory(model.model)
    names = [place.name for place in places]
    if len(history[0]) < 2:
        raise ExportError(_refusal(model, streams, places, names, _ONE_CALL))
    if any(layout != runs[0][0].layouts[0] for stream, _ in runs for layout in stream.layouts):
        raise ExportError(_refusal(model, streams, places, names, _OTHER_RESULTS))
    try:
        found = Inference(Observation.of(memory.read(places)), history, streams.held, known)
    except Unforeseen as error:
        raise ExportError(_refusal(model, streams, places, error.names, _TOO_MANY)) from None
    layout = StateLayout(memory, places, found.slots, found.phases, found.selector, scratch)
    if starts_apart := all(map(found.phase_of.get, found.later)):
        stand_in = _stand_in(found, streams.held)
        other = Inference(stand_in, history, streams.held, known)
        simpler = replace(layout, slots=other.slots, phases=other.phases, selector=other.selector)
        if all(_starts_alike(model, signature, simpler, stand_in, c) for c in streams.starts):
            found, layout = other, simpler
    sizes = _sizes_seen(found, streams.held)
    axes = {name: Axis(name, min=None if min(seen) else 0) for name, seen in sizes.items()}
    least = {**dict.fromkeys(streams.held, 1), **{n: axis.smallest for n, axis in axes.items()}}
    blank = _blanks(layout, {**least, **signature.sizes_of(example)}, example)
    return ModelWithState(
        model,
        layout,
        streams,
        _specs(layout.slots, isinstance(model.model, Function)),
        axes,
        layout.pack(found.initial.values, _blanks(layout, least, example)),
        layout.pack(_typical(found, history).values, blank),
        {name: max(seen) for name, seen in sizes.items()},
        statistics.median(runs[0][0].seconds),
        found.counters(),
        starts_apart,
    )


_ONE_CALL = (
    "The model itself fails by its second call on the example, with what it keeps in {}.{}\n"
    "Give an example that it can be called with repeatedly."
)
_OTHER_RESULTS = (
    "The structure of the model's result changes from call to call, with what it keeps in {}, and "
    "a file has one set of outputs.{}\nReturn the same tensors each time, empty if need be."
)
_TOO_MANY = (
    f"The state in {{}} takes more than {MOST_PHASES} structures, as a list does that keeps "
    "growing, or is neither a tensor nor a number. A file has one set of inputs.{}\nKeep it in one "
    "tensor, which torch.cat may grow."
)


def _refusal(
    model: Reference, streams: Streams, places: Sequence[Place], names: Collection[str], text: str
) -> str:
    memory = Memory(model.model)
    owners = (next((p for p in places if is_within(n, p.name)), None) for n in sorted(names))
    pairs = zip(owners, sorted(names), strict=True)
    blamed = list(dict.fromkeys(place or memory.place_of(name) for place, name in pairs))[:6]
    line = line_of_change(model, streams.named[EXAMPLE], blamed)
    return text.format(", ".join(p.name for p in blamed) or "its state", at(line))


def _as_function(model: Reference, layout: StateLayout, tensors: Tensors) -> Reference:
    return model.of_piece(
        lambda module: lambda *given: layout.run(module, model.example, given),
        Inputs(tuple(tensors)),
    )


def _stand_in(found: Inference, held: Collection[str]) -> Observation:
    """Give the initial state the next one's structure. None often means zeros, or empty."""
    phase, initial = found.phases[found.phase_of[found.later[0]]], found.initial.leaves
    made: dict[Slot, torch.Tensor] = {}

    def fill(path: str, leaf: Any) -> Any:
        slot = next((s for s in found.slots if path in s.paths and s.takes(leaf)), None)
        own = initial.get(path)
        if slot is None or path in phase.fixed:
            return leaf
        if slot.takes(own) or slot.kind:
            return own if slot.takes(own) else slot.kind(0)  # type: ignore[misc]
        zeros = leaf.new_zeros([n if isinstance(n, int) else int(n in held) for n in slot.shape])
        if kind_of(own) or isinstance(own, torch.Tensor):
            with contextlib.suppress(RuntimeError):  # it doesn't broadcast
                zeros.copy_(torch.as_tensor(own))
        return made.setdefault(slot, zeros)

    return Observation.of(map_values(phase.values, fill))


def _starts_alike(
    model: Reference, signature: Signature, layout: StateLayout, start: Observation, call: Tensors
) -> bool:
    """Whether a call gives the same result and state from `start` as from the initial state."""
    stream, seen = observe(model, signature, [call], layout.places, True)
    sizes = signature.sizes_of(call)
    try:
        blank = _blanks(layout, sizes, call)
        state = [
            tensor.expand([sizes.get(str(n), -1) for n in slot.shape])
            for slot, tensor in zip(layout.slots, layout.pack(start.values, blank), strict=True)
        ]
        expected = [to_file(tensor).cpu() for tensor in layout.pack(seen[0].values, state)]
    except (Unforeseen, IndexError):
        return False
    outcome = _as_function(model, layout, [*call, *state]).attempt([*call, *state])
    assert stream.outcome is not None
    wanted = [*stream.outcome.outputs, *expected]
    return isinstance(outcome, Outcome) and agree(wanted, outcome.outputs)


def _blanks(layout: StateLayout, sizes: Mapping[str, int], like: Tensors) -> list[torch.Tensor]:
    """Zeros, for the slots that a phase doesn't use."""
    return [
        torch.zeros(
            [n if isinstance(n, int) else sizes.get(n, 1) for n in slot.shape],
            dtype=slot.dtype,
            device=like[0].device if like and not slot.kind else None,
        )
        for slot in layout.slots
    ]


def _sizes_seen(found: Inference, held: Collection[str]) -> dict[str, set[int]]:
    """Return the sizes that each of the state's own axes had."""
    sizes: dict[str, set[int]] = {}
    for slot in found.slots:
        leaves = [slot.leaf_in(each.leaves) for each in (found.initial, *found.later)]
        for dim, axis in enumerate(slot.shape):
            if isinstance(axis, str) and axis not in held:
                sizes.setdefault(axis, set()).update(t.shape[dim] for t in leaves if t is not None)
    return sizes


def _typical(found: Inference, history: History) -> Observation:
    """An early state of the example's stream, in its usual phase, with the fewest sizes below 2."""
    seen = history[0][:-1]
    ((usual, _),) = Counter(found.phase_of[each] for each in seen).most_common(1)
    members = [each for each in seen if found.phase_of[each] == usual]

    def small_sizes(each: Observation) -> int:
        return sum(n < 2 for t in each.leaves.values() if torch.is_tensor(t) for n in t.shape)

    return min(members[1:] or members, key=small_sizes)


def _specs(slots: Sequence[Slot], is_function: bool) -> tuple[TensorSpec, ...]:
    """If a function reaches all its state through one variable, that isn't part of the names."""
    roots = {slot.name.partition(".")[0] for slot in slots if "." in slot.name}
    prefix = f"{roots.pop()}." if is_function and len(roots) == 1 else ""
    names = [slot.name.removeprefix(prefix) for slot in slots]
    names = names if len(set(names)) == len(names) else [slot.name for slot in slots]
    return tuple(
        TensorSpec(f"state.{name}", name_of(slot.dtype), slot.shape)
        for name, slot in zip(names, slots, strict=True)
    )
