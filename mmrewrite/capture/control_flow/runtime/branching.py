"""Trace both sides of a branch, and join what they leave behind."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from mmrewrite.capture.control_flow.runtime import forms
from mmrewrite.capture.control_flow.runtime.conditions import (
    Truth,
    as_flag,
    as_tensor,
    kind_of,
    not_,
    truth,
)
from mmrewrite.capture.control_flow.runtime.joining import Joiner
from mmrewrite.capture.control_flow.runtime.memory import PythonState, Slot
from mmrewrite.capture.control_flow.runtime.sequences import kind_of_number
from mmrewrite.capture.control_flow.runtime.session import DATA, session
from mmrewrite.capture.control_flow.subgraphs import size_facts
from mmrewrite.capture.control_flow.subgraphs.flow_operators import IF, SubgraphMeta
from mmrewrite.capture.control_flow.subgraphs.regions import Region, meta_of
from mmrewrite.capture.control_flow.subgraphs.size_facts import Expr, expr_of

Side = Callable[[], Any]

_LONGEST = 150  # operations in a size's formula, which each further branch would multiply


def _nothing() -> None:
    pass


def branch(
    test: Any, then: Side, otherwise: Side = _nothing, unused: str = "", blocks: Sequence[Any] = ()
) -> Any:
    """`then() if test else otherwise()`.

    `unused` names variables that nothing reads afterwards. They are those of the sides, or of the
    `blocks` that the sides call.
    """
    condition = truth(test)
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    memory = PythonState((*blocks, then, otherwise), unused)
    if kind_of(condition) == DATA:
        return _fork(condition, (then, otherwise), memory, (None, None))
    env, expr = session().recording.env, expr_of(condition)
    hints = [size_facts.witness(env, side) for side in (expr, ~expr)]
    if None not in hints:
        try:
            return _fork(condition, (then, otherwise), memory, hints)
        except Exception as error:
            memory.restore()
            session().give_up(error)
    return then() if condition else otherwise()


def _fork(
    condition: Truth, sides: Sequence[Side], memory: PythonState, hints: Sequence[Any]
) -> Any:
    recording = session().recording
    expr = None if isinstance(condition, torch.Tensor) else expr_of(condition)
    suppositions = (None, None) if expr is None else (expr, ~expr)
    regions = [Region(recording, *pair) for pair in zip(suppositions, hints, strict=True)]
    joiner = _BranchJoiner(recording, memory, recording.symbols(), condition, regions)
    results, changes = [], []
    slots: dict[Slot, None] = {}
    for region, side in zip(regions, sides, strict=True):
        with region.opened():
            result = side()
            _narrow(memory)
            results.append(memory.detached(result))
        session().read_only.check()
        slots |= dict.fromkeys(memory.changed())
        changes.append(memory.restore())
    values = [
        [result, *memory.read_after(made, slots)]
        for result, made in zip(results, changes, strict=True)
    ]
    pairs = zip(values[0][1:], values[1][1:], slots, strict=True)
    common = [joiner.form(values[0][0], values[1][0], "")]
    common += [joiner.slot_form(a, b, slot) for a, b, slot in pairs]
    tensors = iter(_emit(joiner, common, values))
    result, *joined = (form.unpack(tensors) for form in common)
    memory.write(dict(zip(slots, joined, strict=True)))
    return result


def _narrow(memory: PythonState) -> None:
    """Drop the options of each variant that the open side's condition rules out."""
    for place in list(memory.variants()) if session().splitting else ():
        place.put(place.variant.narrowed())


def _emit(joiner: _BranchJoiner, common: Sequence[forms.Form], values: Sequence[Any]) -> list[Any]:
    """Record the If, unless the sides differ in nothing that a formula doesn't give."""
    recording, regions = joiner.recording, joiner.regions
    packed, outlines, outputs = [], [], []
    for region, side in zip(regions, values, strict=True):
        with region.opened():
            packed.append([t for form, v in zip(common, side, strict=True) for t in form.pack(v)])
            outlines.append(joiner.outline(packed[-1]))
    metas = joiner.metas(*outlines)
    for region, items, other in zip(regions, packed, reversed(outlines), strict=True):
        with region.opened():
            outputs.append([recording.node(t.clone()) for t in joiner.realize(items, other)])
    for region in regions:
        recording.aliases.place(region.nodes, regions[0], region)
    found = [r.operands(nodes, joiner.outer) for r, nodes in zip(regions, outputs, strict=True)]
    operands = list(dict.fromkeys(found[0] + found[1]))
    changed = list(dict.fromkeys(node for region in regions for node in region.changed(operands)))
    kind = kind_of(joiner.condition)
    if not metas and not changed:
        recording.guards += regions[0].guards + regions[1].guards
        session().note(kind, "Both sides are one formula.")
        return []
    count = len(metas)
    metas += map(meta_of, changed)
    subgraphs = [
        region.cut(operands, [*nodes, *changed], SubgraphMeta(region.facts, tuple(metas)))
        for region, nodes in zip(regions, outputs, strict=True)
    ]
    test = recording.node(as_tensor(joiner.condition, torch.bool))
    results = recording.call(IF, (test, *subgraphs, operands), metas)
    for operand, result in zip(changed, results[count:], strict=True):
        recording.write_back(operand, result)
    recording.aliases.add(recording.last_node(), packed, results)
    session().note(kind, "It is an If.")
    return results[:count]


@dataclass
class _BranchJoiner(Joiner):
    condition: Truth
    regions: Sequence[Region]
    withholds_sets = True

    def number_form(self, a: Any, b: Any) -> forms.Form:
        condition, number = self.condition, self.recording.number
        if isinstance(a, bool) and isinstance(b, bool):
            return forms.Computed(lambda: as_flag(condition) if a else not_(condition))
        kinds, ours, theirs = {kind_of_number(a), kind_of_number(b)}, expr_of(a), expr_of(b)
        if kinds == {int} and (formula := self.size(ours, theirs)) is not None:
            return forms.Computed(lambda: number(formula))
        test = expr_of(condition) if isinstance(condition, torch.SymBool) else None
        if kinds == {bool} and test is not None and self._usable(test, ours, theirs):
            # torch can't suppose a condition that has a test and its negation in one clause.
            either = sympy.simplify_logic((test & ours) | (~test & theirs), deep=False)
            return forms.Computed(lambda: bool(either) if either.is_Atom else number(either))
        return super().number_form(a, b)

    def _usable(self, *exprs: Expr) -> bool:
        """Whether these can be computed outside the sides that they come from."""
        return all(
            self.is_outer(expr)
            and self.recording.can_compute(expr)
            and not size_facts.may_divide_by_zero(self.recording.env, expr)
            for expr in exprs
        )

    def size(self, a: Expr, b: Expr) -> Expr | None:
        if not self._usable(a, b):
            return None
        if a == b:
            return a
        if isinstance(self.condition, torch.Tensor):
            return None
        test = expr_of(self.condition)
        if any(map(size_facts.follows_data, (test, a, b))):
            return self._proved(a, b)
        guess = self._guessed(test, a, b)
        if guess is not None or (weight := size_facts.indicator(test)) is None:
            return guess
        blend = a * weight + b * (1 - weight)
        return blend if sympy.count_ops(blend) <= _LONGEST else None

    def _proved(self, a: Expr, b: Expr) -> Expr | None:
        """A side's size serves both if the other side's condition makes them equal."""
        for region, size in zip(self.regions, (b, a), strict=True):
            with region.opened():
                if size_facts.settled(self.recording.env, sympy.Eq(a, b)):
                    return size
        return None

    def _guessed(self, test: Expr, a: Expr, b: Expr) -> Expr | None:
        """Padding up to a multiple pads by nothing at a multiple. The check tests the guess."""
        holds, ours, theirs = map(size_facts.formula, (test, a, b))
        points = size_facts.samples(self.recording.env, test, a, b)
        rows = [(holds(point), ours(point), theirs(point)) for point in points]
        guesses: list[tuple[Expr, Callable[..., Any], Expr]] = [
            (a, lambda x, y: x, test | sympy.Eq(a, b)),
            (b, lambda x, y: y, ~test | sympy.Eq(a, b)),
            (size_facts.Min(a, b), min, (test & (a <= b)) | (~test & (a >= b))),
            (size_facts.Max(a, b), max, (test & (a >= b)) | (~test & (a <= b))),
        ]
        for size, guess, claim in guesses:
            if all(None in row or guess(*row[1:]) == row[1 if row[0] else 2] for row in rows):
                self.recording.assume(claim)
                return size
        return None
