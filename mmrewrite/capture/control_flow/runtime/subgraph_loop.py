"""Trace a loop's body until what it carries has a form that no further step would widen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from mmrewrite.capture.control_flow.runtime import forms
from mmrewrite.capture.control_flow.runtime.conditions import Truth, as_tensor
from mmrewrite.capture.control_flow.runtime.joining import Joiner
from mmrewrite.capture.control_flow.runtime.memory import PythonState, Slot
from mmrewrite.capture.control_flow.runtime.rows import Rows, gathered
from mmrewrite.capture.control_flow.runtime.session import session
from mmrewrite.capture.control_flow.runtime.values import DEEPEST, are_equal, parts_of
from mmrewrite.capture.control_flow.subgraphs import size_facts
from mmrewrite.capture.control_flow.subgraphs.flow_operators import (
    LOOP,
    Fresh,
    SubgraphMeta,
    TensorMeta,
)
from mmrewrite.capture.control_flow.subgraphs.regions import Region, Unsupported, meta_of
from mmrewrite.torch_compat.export_program import assume
from mmrewrite.torch_compat.tracing import storage_of

_TRIALS = 8
_COUNTER = TensorMeta(torch.int64, torch.device("cpu"), ())


class _LoopJoiner(Joiner):
    at_start: Any = None  # the symbols' ranges when the step began
    parameters: Sequence[torch.Tensor] = ()  # what the step was handed

    def form(self, a: Any, b: Any, name: str, depth: int = 0) -> forms.Form:
        """What a step changes in place, as `total += x` does, is still carried."""
        if self._holds_a_parameter(a) and are_equal(a, b):
            return self._differing(a, b, name, depth)
        return super().form(a, b, name, depth)

    def _holds_a_parameter(self, value: Any, depth: int = 0) -> bool:
        if isinstance(value, torch.Tensor):
            return any(value is parameter for parameter in self.parameters)
        is_plain = type(value) in (list, tuple, dict) and depth < DEEPEST
        parts = (parts_of(value) or {}).values() if is_plain else ()
        return any(self._holds_a_parameter(part, depth + 1) for part in parts)

    def bounds(self, expr: Any) -> tuple[int | None, int | None]:
        """What a step requires of its inputs needn't hold if there is no step."""
        return size_facts.bounds(self.recording.env, expr, self.at_start)

    def span(self, ranges: Sequence[tuple[Any, Any]]) -> tuple[int | None, int | None]:
        """Keep only bounds that a few trials can settle: not negative, and not empty."""
        low = super().span(ranges)[0]
        return None if low is None or low < 0 else min(low, 1), None


@dataclass
class _Trial:
    """One trace of the body, and what the next would have to carry."""

    region: Region
    parameters: list[torch.Tensor] = field(default_factory=list)
    going: Truth = True
    common: dict[Slot, forms.Form] = field(default_factory=dict)
    metas: list[TensorMeta] = field(default_factory=list)
    packed: list[Any] = field(default_factory=list)
    outlines: tuple[Any, Any] = ((), ())
    appended: dict[int, tuple[Any, ...]] = field(default_factory=dict)  # by the parameter's `id`


class SubgraphLoop:
    """`step(n)` runs the body for the nth time, and returns whether to go on.

    `blocks` are the model's own functions in it. With no `limit`, only `step` ends the loop.
    """

    def __init__(
        self, step: Callable[[Any], Truth], limit: Any, blocks: Sequence[Any], unused: str
    ):
        self.step, self.limit, self.blocks, self.unused = step, limit, blocks, unused
        self.recording = session().recording
        self.memory = PythonState(blocks, unused)
        self.joiner = _LoopJoiner(self.recording, self.memory, self.recording.symbols())

    def record(self, going: Truth) -> None:
        """On failure, the variables are as they were."""
        previous = None
        for _ in range(_TRIALS):
            try:
                trial = self._try(previous)
            finally:
                self.memory.restore()
            self.recording.aliases.place(trial.region.nodes, self, trial)
            if previous and (trial.common, trial.metas) == (previous.common, previous.metas):
                return self._emit(trial, going)
            previous = trial
        raise Unsupported(
            "the variables of this loop change their form with every step. "
            "Give each one the dtype, rank and structure before the loop that it has after a step"
        )

    def _try(self, previous: _Trial | None) -> _Trial:
        trial, memory, joiner = _Trial(Region(self.recording)), self.memory, self.joiner
        with trial.region.opened():
            carried = previous.common if previous else {}
            trial.parameters = self.recording.parameters(
                [_COUNTER, *(previous.metas if previous else ())]
            )
            tensors, joiner.parameters = iter(trial.parameters), trial.parameters
            number = forms.Number(int, 0).unpack(tensors)
            memory.write({slot: form.unpack(tensors) for slot, form in carried.items()})
            joiner.at_start = dict(self.recording.env.var_to_range)
            if self.limit is not None:
                assume(number < self.limit)
            before, after = self._run(trial, number, list(carried))
            trial.common = {
                slot: joiner.slot_form(before[slot], after[slot], slot) for slot in after
            }
            trial.appended = self._only_appended(before, after)
            first, trial.packed = (_pack(trial.common, values) for values in (before, after))
            trial.outlines = (joiner.outline(first), joiner.outline(trial.packed))
        trial.metas = joiner.metas(*trial.outlines)
        return trial

    def _run(self, trial: _Trial, number: Any, carried: list[Slot]) -> tuple[Any, Any]:
        """Run one step. Returns the values of all that it carries, before and after."""
        memory, inner = self.memory, PythonState(self.blocks, self.unused, self.memory)
        try:
            trial.going = self.step(number)
            changed = inner.changed()
            held = set(map(id, inner.variables()))  # the next step changes these again
            session().read_only.check(*(s.holder for s in changed if s.identity in held))
            # A container that was made for this step is carried as part of what holds it.
            slots = dict.fromkeys([*carried, *filter(memory.has, changed)])
            after = {slot: inner.detached(memory.read(slot)) for slot in slots}
        finally:
            inner.restore()
        before = {slot: memory.read(slot) for slot in slots}
        return before, after

    def _only_appended(self, before: Any, after: Any) -> dict[int, tuple[Any, ...]]:
        """Find the lists that each step adds to and never reads. These needn't be carried."""
        found = {}
        for slot, rows in after.items():
            old = before[slot]
            if not (isinstance(old, Rows) and isinstance(rows, Rows) and rows.data is old.data):
                continue
            if rows.axis is None and rows.tail and not self.recording.node(old.data).users:
                found[id(old.data)] = rows.tail
        return found

    def _emit(self, trial: _Trial, going: Truth) -> None:
        recording, joiner, region = self.recording, self.joiner, trial.region
        parameters, start = trial.parameters, {s: self.memory.read(s) for s in trial.common}
        initial = joiner.realize(_pack(trial.common, start), trial.outlines[1])
        stacked = [i for i, tensor in enumerate(parameters[1:]) if id(tensor) in trial.appended]
        carried = [i for i in range(len(initial)) if i not in stacked]
        with region.opened():
            ends = joiner.realize(trial.packed, trial.outlines[0])
            rows = [
                gathered([trial.appended[id(parameters[i + 1])]], None, ends[i].dtype)
                for i in stacked
            ]
            tensors = [as_tensor(trial.going, torch.bool), *(ends[i] for i in carried), *rows]
            outputs = [recording.node(tensor.clone()) for tensor in tensors]
        kept = [parameters[0], *(parameters[i + 1] for i in carried)]
        operands = region.operands(outputs, joiner.outer)
        changed = region.changed(operands)
        operands = [node for node in dict.fromkeys(operands) if node not in changed]
        count = Fresh(-1)
        if trial.going is True and going is True:
            count = size_facts.expr_of(self.limit)
        metas = [*(trial.metas[i] for i in carried), *map(meta_of, changed)]
        metas += [(row := meta_of(t))._replace(dims=(count, *row.dims)) for t in rows]
        edge = 1 + len(carried)
        body = region.cut(
            [*map(recording.parameter_node, kept), *changed, *operands],
            [*outputs[:edge], *changed, *outputs[edge:]],
            SubgraphMeta(
                region.facts, tuple(metas), (*kept, *(node.meta["val"] for node in changed))
            ),
        )
        limit = None if self.limit is None else recording.node(as_tensor(self.limit, torch.int64))
        first = [recording.node(initial[i].clone()) for i in carried]
        recording.aliases.place(first, self, None)  # these are made before any step
        self._alias_parameters(trial, (initial, ends), [*operands, *changed])
        test = recording.node(as_tensor(going, torch.bool))
        results = iter(recording.call(LOOP, (limit, test, body, first + changed, operands), metas))
        finals = {i: next(results) for i in carried}
        for operand in changed:
            recording.write_back(operand, next(results))
        finals |= {i: _after(initial[i], next(results)) for i in stacked}
        ordered = [finals[i] for i in range(len(initial))]
        recording.aliases.add(recording.last_node(), (initial, ends), ordered)
        parts = iter(ordered)
        self.memory.write({slot: form.unpack(parts) for slot, form in trial.common.items()})

    def _alias_parameters(self, trial: _Trial, paths: Any, operands: Sequence[Any]) -> None:
        """A step gets what the loop began with, or what the step before it ended with."""
        aliases, (counter, *carried) = self.recording.aliases, trial.parameters
        aliases.place(trial.region.nodes, self, trial)
        local = {*map(storage_of, trial.region.nodes)} - {*map(storage_of, operands)}
        aliases.add(self.recording.parameter_node(counter), paths, carried, without=local)


def _pack(common: dict[Slot, forms.Form], values: dict[Slot, Any]) -> list[Any]:
    return [tensor for slot, form in common.items() for tensor in form.pack(values[slot])]


def _after(initial: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    """After no step at all, a runtime doesn't know the shape of a row; the reshape tells it."""
    rows = steps.reshape(steps.shape[0] * steps.shape[1], *initial.shape[1:])
    is_empty = size_facts.expr_of(initial.shape[0]) == sympy.Integer(0)
    return rows if is_empty else torch.cat([initial, rows])
