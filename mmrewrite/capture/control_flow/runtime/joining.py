"""Find the form and the shapes that suit the values of two paths."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import sympy
import torch

from mmrewrite.capture.control_flow.runtime import forms
from mmrewrite.capture.control_flow.runtime.dynamic_list import DynamicList
from mmrewrite.capture.control_flow.runtime.forms import Fill, Form
from mmrewrite.capture.control_flow.runtime.memory import PythonState, Slot
from mmrewrite.capture.control_flow.runtime.records import (
    are_records,
    column,
    field_name,
    fields_of,
)
from mmrewrite.capture.control_flow.runtime.rows import row_type
from mmrewrite.capture.control_flow.runtime.sequences import Steps, kind_of_number
from mmrewrite.capture.control_flow.runtime.session import Unjoinable, session
from mmrewrite.capture.control_flow.runtime.unknown_set import UnknownSet
from mmrewrite.capture.control_flow.runtime.values import (
    DEEPEST,
    UNSET,
    are_equal,
    describe,
    have_same_parts,
    parts_of,
)
from mmrewrite.capture.control_flow.runtime.variant import Variant, options_of
from mmrewrite.capture.control_flow.subgraphs import size_facts
from mmrewrite.capture.control_flow.subgraphs.flow_operators import Fresh, TensorMeta
from mmrewrite.capture.control_flow.subgraphs.regions import Recording, meta_of
from mmrewrite.capture.control_flow.subgraphs.size_facts import Expr, expr_of
from mmrewrite.capture.control_flow.syntax.jumps import RESULT

_MOST_OPTIONS = 4  # forms of one variable, for each of which its statements are traced


@dataclass
class Joiner:
    """Joins the values of two paths. `outer` are the size symbols that exist on both."""

    recording: Recording
    memory: PythonState
    outer: frozenset[Any]
    withholds_sets: ClassVar[bool] = False  # an object's set that differs becomes an `UnknownSet`

    def is_outer(self, expr: Expr) -> bool:
        return bool(expr.free_symbols <= self.outer)

    def bounds(self, expr: Expr) -> tuple[int | None, int | None]:
        return size_facts.bounds(self.recording.env, expr)

    def slot_form(self, a: Any, b: Any, slot: Slot) -> Form:
        """Return a form for both values of a slot, which may be that of a `Variant`."""
        try:
            return self.form(a, b, slot.name)
        except Unjoinable as error:
            is_variable = any(value is slot.holder for value in self.memory.variables())
            if isinstance(slot.holder, set) and not is_variable and self.withholds_sets:
                return forms.Fixed(UnknownSet(slot.name))
            error.reaches_caller = slot.name == RESULT
            error.is_held = not (
                error.reaches_caller or isinstance(slot.holder, (set, DynamicList))
            )
            if not self._allows_a_variant(error):
                raise
            if not isinstance(slot.holder, list):
                return self._either(a, b, slot.name)
            if not have_same_parts(a, b):
                raise
        pairs = enumerate(zip(a, b, strict=True))
        return forms.Nested(a, {n: self._any_form(*pair, f"{slot.name}.{n}") for n, pair in pairs})

    def _allows_a_variant(self, error: Unjoinable) -> bool:
        """Whether the paths are statements of a function that is ready for a `Variant`."""
        code = self.memory.functions[0].__code__
        is_received = session().splitting.get(code.co_filename)
        if is_received is None or code.co_name == "<lambda>":
            return False
        return error.is_held or (error.reaches_caller and is_received)

    def _any_form(self, a: Any, b: Any, name: str) -> Form:
        return self.form(a, b, name) if self._fits(a, b) else self._either(a, b, name)

    def _either(self, a: Any, b: Any, name: str) -> Form:
        samples: list[Any] = []

        def place(value: Any) -> int:
            fitting = (n for n, sample in enumerate(samples) if self._fits(sample, value))
            return next(fitting, len(samples))

        sides: list[dict[int, tuple[Any, Any]]] = [{}, {}]
        for side, whole in zip(sides, (a, b), strict=True):
            for condition, value in options_of(whole):
                if (number := place(value)) in side or number == _MOST_OPTIONS:
                    raise _unjoinable(name, samples[-1], value)
                samples[number : number + 1] = samples[number : number + 1] or [value]
                side[number] = (condition, value)
        options = []
        for number in range(len(samples)):
            (first, ours), (second, theirs) = (side.get(number, (False, UNSET)) for side in sides)
            options.append((self.form(first, second, name), self.form(ours, theirs, name)))
        return forms.Either(options, place)

    def _fits(self, a: Any, b: Any) -> bool:
        try:
            Joiner(self.recording, self.memory, self.outer).form(a, b, "")
        except Unjoinable:
            return False
        return True

    def form(self, a: Any, b: Any, name: str, depth: int = 0) -> Form:
        """Return a form that both values have, or raise `Unjoinable` about the variable `name`."""
        if are_equal(a, b):
            return forms.Fixed(set(a) if type(a) is set and a is not b else a)
        if unknown := [value for value in (a, b) if isinstance(value, UnknownSet)]:
            return forms.Fixed(unknown[0])
        if isinstance(a, Variant) or isinstance(b, Variant):
            return self._either(a, b, name)
        objects = [self.memory.original(value) for value in (a, b) if value is not UNSET]
        if objects[0] is objects[-1] and parts_of(objects[0]) and self.memory.knows(objects[0]):
            return forms.Fixed(objects[0])  # what has changed in it is joined slot by slot
        if a is UNSET or b is UNSET:
            a = b = b if a is UNSET else a
            if not isinstance(a, (torch.Tensor, DynamicList, *size_facts.SYMBOLIC)) and (
                self.memory.knows(a) or not parts_of(a)
            ):
                return forms.Fixed(a)
            return self._differing(a, b, name, depth, unset=True)
        return self._differing(a, b, name, depth)

    def _differing(self, a: Any, b: Any, name: str, depth: int, unset: bool = False) -> Form:
        if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
            return _tensor_form(a, b, name)
        if kind_of_number(a) and kind_of_number(b):
            return self.number_form(a, b)
        are_lists = isinstance(a, (list, tuple)) and isinstance(b, (list, tuple))
        if are_lists and (isinstance(a, Steps) or isinstance(b, Steps) or len(a) != len(b)):
            return self._growing([a, b], _subject(name))
        if not have_same_parts(a, b) or depth > DEEPEST:
            raise _unjoinable(name, a, b)
        ours, theirs = parts_of(a) or {}, parts_of(b) or {}
        inner = {
            key: self.form(part, UNSET if unset else theirs[key], f"{name}.{key}", depth + 1)
            for key, part in ours.items()
        }
        return forms.Nested(a, inner)

    def number_form(self, a: Any, b: Any) -> Form:
        kinds = {kind_of_number(a), kind_of_number(b)}
        kind = next(kind for kind in (float, int, bool) if kind in kinds)
        if kinds != {int}:
            return forms.Number(kind)
        ranges = [self.bounds(expr_of(n)) for n in (a, b)]
        return forms.Number(int, *self.span(ranges))

    def span(self, ranges: Sequence[tuple[Any, Any]]) -> tuple[int | None, int | None]:
        """Return the least range that covers `ranges`. None is an open end."""
        lows, highs = zip(*ranges, strict=True)
        return None if None in lows else min(lows), None if None in highs else max(highs)

    def _growing(self, lists: Sequence[Any], name: str) -> Form:
        if not are_records(lists):
            return forms.Growing(row_type(lists, name, self.is_outer))
        sample, keys = fields_of(lists, name)
        columns = {key: [column(items, key) for items in lists] for key in keys}
        return forms.Columns(
            sample, {k: self._growing(c, field_name(name, sample, k)) for k, c in columns.items()}
        )

    def outline(self, packed: Sequence[Any]) -> list[Any]:
        """Return each tensor's meta and its sizes' ranges. Inside the region, more is known."""
        return [
            item
            if isinstance(item, Fill)
            else (meta := meta_of(item), [self.bounds(n) for n in meta.dims])
            for item in packed
        ]

    def metas(self, ours: Sequence[Any], theirs: Sequence[Any]) -> list[TensorMeta]:
        """Join two outlines. Sizes that go together on both paths stay one size."""
        joined: dict[tuple[Expr, Expr], Any] = {}
        metas = []
        for pair in zip(ours, theirs, strict=True):
            real = next(item for item in pair if not isinstance(item, Fill))
            (first, ranges), (second, others) = (self._filled(item, *real) for item in pair)
            dims = []
            for a, b, *both in zip(first.dims, second.dims, ranges, others, strict=True):
                if (a, b) not in joined:
                    size = a if a == b and self.is_outer(a) else self.size(a, b)
                    low, high = self.span(both)
                    joined[a, b] = (
                        Fresh(len(joined), max(low or 0, 0), high) if size is None else size
                    )
                dims.append(joined[a, b])
            metas.append(first._replace(dims=tuple(dims)))
        return metas

    def size(self, a: Expr, b: Expr) -> Expr | None:
        """Return one formula that gives each path's size, or None."""
        return None

    def _filled(
        self, item: Any, meta: TensorMeta, ranges: list[Any]
    ) -> tuple[TensorMeta, list[Any]]:
        if not isinstance(item, Fill):
            return item  # type: ignore[no-any-return]
        kept = [axis != item.empty and self.is_outer(n) for axis, n in enumerate(meta.dims)]
        dims = (n if keep else sympy.Integer(0) for n, keep in zip(meta.dims, kept, strict=True))
        spans = [span if keep else (0, 0) for span, keep in zip(ranges, kept, strict=True)]
        return meta._replace(dims=tuple(dims)), spans

    def realize(self, packed: Sequence[Any], counterparts: Sequence[Any]) -> list[torch.Tensor]:
        """Make a tensor of each `Fill`, given the other path's outline."""
        tensors = []
        for item, counterpart in zip(packed, counterparts, strict=True):
            if isinstance(item, Fill):
                dtype, device, dims = self._filled(item, *counterpart)[0]
                shape = [self.recording.number(dim) for dim in dims]
                value = torch.scalar_tensor(item.value, dtype=dtype, device=device)
                item = value.expand(shape).clone()  # a step may write to it
            tensors.append(item)
        return tensors


def _tensor_form(a: Any, b: Any, name: str) -> Form:
    tensor, other = (a, b) if isinstance(a, torch.Tensor) else (b, a)
    if isinstance(other, torch.Tensor):
        fits = (tensor.dtype, tensor.ndim, tensor.device) == (other.dtype, other.ndim, other.device)
        is_field = "." in name and (tensor.ndim, tensor.device) == (other.ndim, other.device)
        if not fits and is_field:
            filled = [each for each in (a, b) if sympy.Integer(0) not in meta_of(each).dims]
            if len(filled) == 1:  # as in `found.labels = torch.zeros(0)`
                return forms.Tensor(filled[0].dtype)
    elif tensor.dtype is torch.bool:
        if kind_of_number(other) is bool and not tensor.ndim:
            return forms.Number(bool)
        fits = False
    else:
        fits = kind_of_number(other) in ((int, float) if tensor.is_floating_point() else (int,))
    if not fits:
        raise _unjoinable(name, a, b)
    return forms.Tensor()


def _subject(name: str) -> str:
    return {RESULT: "the result", "": "the value"}.get(name, name.replace(RESULT, "result"))


def _unjoinable(name: str, a: Any, b: Any) -> Unjoinable:
    if a is None or b is None:
        advice = "In place of None, use zeros or an empty tensor, with a flag if one is needed"
    elif isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        advice = "Cast or reshape one of them"
    else:
        advice = "Make the paths differ only in the values of tensors and numbers"
    return Unjoinable(
        f"{_subject(name)} is {describe(a)} on one path and {describe(b)} on the other. {advice}"
    )
