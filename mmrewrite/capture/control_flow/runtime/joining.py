"""Find the form and the shapes that suit the values of two paths."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from mmrewrite.capture.control_flow.runtime import forms
from mmrewrite.capture.control_flow.runtime.forms import Fill, Form
from mmrewrite.capture.control_flow.runtime.memory import UNSET, PythonState
from mmrewrite.capture.control_flow.runtime.sequences import DTYPES, Rows, Steps, kind_of_number
from mmrewrite.capture.control_flow.runtime.session import Unjoinable
from mmrewrite.capture.control_flow.subgraphs import size_facts
from mmrewrite.capture.control_flow.subgraphs.flow_operators import Fresh, TensorMeta
from mmrewrite.capture.control_flow.subgraphs.regions import Recording, meta_of
from mmrewrite.capture.control_flow.subgraphs.size_facts import Expr, expr_of

_DEEPEST = 8


@dataclass
class Joiner:
    """Joins the values of two paths. `outer` are the size symbols that exist on both."""

    recording: Recording
    memory: PythonState
    outer: frozenset[Any]

    def is_outer(self, expr: Expr) -> bool:
        return bool(expr.free_symbols <= self.outer)

    def bounds(self, expr: Expr) -> tuple[int | None, int | None]:
        return size_facts.bounds(self.recording.env, expr)

    def form(self, a: Any, b: Any, name: str, depth: int = 0) -> Form:
        """Return a form that both values have, or raise `Unjoinable` about the variable `name`."""
        if a is b or _are_equal(a, b):
            return forms.Fixed(a)
        if a is UNSET or b is UNSET:
            a = b = b if a is UNSET else a
            if not isinstance(a, (torch.Tensor, Rows, *size_facts.SYMBOLIC)) and (
                self.memory.knows(a) or not forms.parts_of(a)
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
            return self._growing(a, b, name)
        ours, theirs = forms.parts_of(a), forms.parts_of(b)
        is_alike = type(a) is type(b) or {type(a), type(b)} == {tuple, torch.Size}
        if not is_alike or ours is None or theirs is None or [*ours] != [*theirs]:
            raise _unjoinable(name, a, b)
        if depth > _DEEPEST:
            raise _unjoinable(name, a, b)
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

    def _growing(self, a: Any, b: Any, name: str) -> Form:
        metas, numbers = [], set()
        axes: set[int] = set()
        for items in (a, b):
            if isinstance(items, Rows):
                dtype, device, dims = meta_of(items.data)
                metas.append(TensorMeta(dtype, device, dims[items.axis is None :]))
                numbers.add(items.numbers)
                axes.update([] if items.axis is None else [items.axis])
            elif isinstance(items, Steps):
                raise Unjoinable(f"{name} is a sequence that can only be looped over")
            for item in items.tail if isinstance(items, Rows) else items:
                if (kind := kind_of_number(item)) is None and not isinstance(item, torch.Tensor):
                    raise Unjoinable(
                        f"the list {name} varies in length, so it may hold only tensors or "
                        f"numbers, not {_describe(item)}"
                    )
                metas.append(TensorMeta(DTYPES[kind], None, ()) if kind else meta_of(item))
                numbers.add(bool(kind))
        if numbers == {True}:
            dtype = functools.reduce(torch.promote_types, (meta.dtype for meta in metas))
            metas = [meta._replace(dtype=dtype) for meta in metas]
        if len({(meta.dtype, len(meta.dims)) for meta in metas}) > 1:
            raise Unjoinable(f"the items of the list {name} differ in dtype or in rank")
        for axis, sizes in enumerate(zip(*(meta.dims for meta in metas), strict=True)):
            if len(set(sizes)) > 1 or not self.is_outer(sizes[0]):
                axes.add(axis)
        if len(axes) > 1:
            raise Unjoinable(f"the items of the list {name} vary in size along more than one axis")
        return forms.Growing(metas[0].dtype, numbers == {True}, min(axes, default=None))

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
                item = torch.scalar_tensor(item.value, dtype=dtype, device=device).expand(shape)
            tensors.append(item)
        return tensors


def _tensor_form(a: Any, b: Any, name: str) -> Form:
    tensor, other = (a, b) if isinstance(a, torch.Tensor) else (b, a)
    if isinstance(other, torch.Tensor):
        fits = (tensor.dtype, tensor.ndim, tensor.device) == (other.dtype, other.ndim, other.device)
    elif tensor.dtype is torch.bool:
        if kind_of_number(other) is bool and not tensor.ndim:
            return forms.Number(bool)
        fits = False
    else:
        fits = kind_of_number(other) in ((int, float) if tensor.is_floating_point() else (int,))
    if not fits:
        raise _unjoinable(name, a, b)
    return forms.Tensor()


def _are_equal(a: Any, b: Any) -> bool:
    is_plain = type(a) is type(b) and isinstance(a, (int, float, str, bytes, torch.device))
    return is_plain and a == b


def _unjoinable(name: str, a: Any, b: Any) -> Unjoinable:
    subject = {"_result": "the result", "": "the value"}.get(
        name, name.replace("_result", "result")
    )
    return Unjoinable(f"{subject} is {_describe(a)} on one path and {_describe(b)} on the other")


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of rank {value.ndim}"
    if value is None or isinstance(value, (str, int, float)):
        return repr(value)
    keys = f" with keys {', '.join(map(str, value))}" if isinstance(value, dict) else ""
    return f"a {(kind_of_number(value) or type(value)).__name__}{keys}"
