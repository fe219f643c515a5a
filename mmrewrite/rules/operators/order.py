"""Sorting, order statistics and searching. As in torch, NaN is the largest value."""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite.onnx.builder import Builder, Size, Value, constant, loop, sort, where
from mmrewrite.onnx.builder.functions import topk
from mmrewrite.onnx.builder.value import promote
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import (
    NAN,
    at_least_1d,
    aten,
    bit_length,
    clamp,
    decomposition_elsewhere,
    is_dynamic,
    is_float,
    known,
    may_be_empty,
    positions,
    static,
    translation,
    translation_elsewhere,
)
from mmrewrite.rules.operators.scans import last_marked


def _picked(values: Value, index: Value, place: Value, dim: int, keepdim: bool) -> list[Value]:
    picked = [values.gather(dim, place), index.gather(dim, place)]
    return picked if keepdim else [value.squeeze(dim) for value in picked]


@decomposition_elsewhere("sort.default sort.stable")
def sort_by_two_topks(
    call: OperatorCall, x: torch.Tensor, dim: int = -1, descending: bool = False, **_: Any
) -> Any:
    """`topk` leaves the order of ties open, so a second one orders by rank and then by position."""
    if not x.ndim or known(x.shape[dim] < 2):
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    rows, n = x.movedim(dim, -1), x.shape[dim]
    keys = rows.int() if x.dtype is torch.bool else rows
    keys, index = keys.topk(n, largest=descending)
    before = keys.index_select(-1, (torch.arange(n, device=x.device) - 1).clamp(min=0))
    is_new = (keys != before) & ((keys == keys) | (before == before))
    index = (is_new.long().cumsum(-1) * n + index).topk(n, largest=False).values % n
    return rows.gather(-1, index).movedim(-1, dim), index.movedim(-1, dim)


@decomposition_elsewhere("topk")
def topk_by_sort(
    call: OperatorCall, x: torch.Tensor, k: int, dim: int, largest: bool, _: bool
) -> Any:
    ordered = x.sort(dim, descending=largest)
    return tuple(each.narrow(dim, 0, k) if x.ndim else each for each in ordered)


@translation("sort.stable", ir="onnx")
@translation("sort.default", "onnxruntime", when=is_float)
def stable_sort(g: Builder, x: Value, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return sort(at_least_1d(x), dim, descending)


@translation("topk", "onnxruntime", when=lambda call: is_float(call) or not call.input.ndim)
def topk_with_nan(g: Builder, x: Value, k: Size, dim: int, largest: bool, _: bool) -> Any:
    return topk(at_least_1d(x), k, dim, largest)


def _reduced_with_index(x: torch.Tensor, dim: int, keepdim: bool) -> Any:
    shape = x.sum(dim, keepdim).shape
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


@translation("kthvalue", shapes=lambda x, k, dim, keepdim: _reduced_with_index(x, dim, keepdim))
def kth_value(g: Builder, x: Value, k: Size, dim: int, keepdim: bool) -> Any:
    picked = [value.slice(dim, -1) for value in topk(at_least_1d(x), k, dim, largest=False)]
    return picked if keepdim else [value.squeeze(dim) for value in picked]


@translation("median.dim nanmedian.dim", shapes=_reduced_with_index)
def median_along(g: Builder, x: Value, dim: int, keepdim: bool) -> Any:
    """The lower of the middle two. `median` gives the first NaN, and `nanmedian` skips them."""
    x = at_least_1d(x)
    n = x.size(dim)
    numbers = (x == x).long().sum(dim, keepdim=True)
    if g.call.op.overloadpacket is aten.median:
        place = where(numbers < n, numbers, (numbers - 1) / 2)
    else:
        place = (where(numbers > 0, numbers, n) - 1) / 2
    return _picked(*sort(x, dim), place, dim, keepdim)


@translation("median.default nanmedian.default", shapes=lambda x: x.new_empty(()))
def median_of_all(g: Builder, x: Value) -> Value:
    if 0 in x.dims:
        return constant(NAN)
    x = x.flatten()
    if x.dtype.is_floating_point and may_be_empty(g.call):
        x = x.pad(0, 0, (x.size(0) == 0).long(), NAN)
    return median_along(g, x, 0, False)[0]


@translation("mode", shapes=_reduced_with_index)
def most_frequent(g: Builder, x: Value, dim: int, keepdim: bool) -> Any:
    """Sort, and find where the first of the longest runs ends."""
    values, index = sort(at_least_1d(x), dim)
    starts = (values.slice(dim, 1) != values.slice(dim, 0, -1)).pad(dim, 1, 0, True)
    run = positions(values, dim) - last_marked(starts, dim)
    return _picked(values, index, run.argmax(dim, keepdim=True), dim, keepdim)


def search(rows: Value, values: Value, right: bool) -> Value:
    """Binary search along the last axis of `rows`, for all of `values` at once."""
    rows, values = promote(rows, values)
    flat = values.flatten() if rows.ndim == 1 else values
    n = rows.size(-1)
    rows = rows.pad(-1, 0, 1)  # a search that has ended still reads one element

    def halve(_: Value, low: Value, high: Value) -> tuple[Value, Value]:
        middle = (low + high) / 2
        probe = rows.gather(-1, middle)
        above = (~(probe > flat if right else probe >= flat) & (low < high)).long()
        return low + above * (middle + 1 - low), middle + above * (high - middle)

    low, high = (constant(bound).expand_as(flat) for bound in (0, n))
    return loop(bit_length(n), halve, low, high)[0].reshape(*values.shape)


def _operand(value: Any, like: Value) -> Value:
    """A number takes a tensor's dtype unless it is of a higher kind."""
    return value if isinstance(value, Value) else promote(like, value)[1]


def _places(values: Any, like: torch.Tensor, out_int32: bool) -> torch.Tensor:
    shape = values.shape if isinstance(values, torch.Tensor) else ()
    return like.new_empty(shape, dtype=torch.int32 if out_int32 else torch.int64)


@translation("searchsorted", shapes=lambda rows, x, out_int32, **_: _places(x, rows, out_int32))
def search_sorted(
    g: Builder, rows: Value, x: Any, right: bool, side: Any, sorter: Any, **_: Any
) -> Value:
    rows = rows if sorter is None else rows.gather(-1, sorter)
    return search(rows, _operand(x, rows), right or side == "right")


@translation(
    "bucketize",
    when=is_dynamic,
    shapes=lambda x, edges, out_int32, **_: _places(x, edges, out_int32),
)
@translation_elsewhere("bucketize")
def bucket_of(g: Builder, x: Any, edges: Value, right: bool, **_: Any) -> Value:
    return search(edges, _operand(x, edges), right)


def _many_candidates(call: OperatorCall) -> bool:
    candidates = call.test_elements.numel()
    return is_dynamic(call) or not static(candidates) or candidates >= 10


@translation(
    "isin.Tensor_Tensor",
    when=_many_candidates,
    shapes=lambda x, *_, **__: x.new_empty(x.shape, dtype=torch.bool),
)
def is_in(g: Builder, x: Value, candidates: Value, invert: bool, **_: Any) -> Value:
    """Search the sorted candidates, in place of comparing every pair."""
    x, candidates = promote(x, candidates.flatten())
    if x.dtype.is_floating_point:
        candidates = candidates.take(0, (candidates == candidates).nonzero().squeeze(0))
    ordered = sort(candidates)[0]
    place = search(ordered, x, right=False)
    found = (ordered.pad(0, 0, 1).take(0, place) == x) & (place < ordered.size(0))
    return ~found if invert else found


def _quantile_shapes(x: torch.Tensor, q: Any, dim: Any, keepdim: bool, **_: Any) -> torch.Tensor:
    front = q.shape if isinstance(q, torch.Tensor) else ()
    return x.new_empty((*front, *x.sum(dim, keepdim).shape))


@translation("quantile nanquantile", when=is_dynamic, shapes=_quantile_shapes)
@translation_elsewhere("quantile nanquantile")
def quantiles(g: Builder, x: Value, q: Any, dim: Any, keepdim: bool, interpolation: str) -> Value:
    """Interpolate in the sorted values at rank q (n - 1). PyTorch's own tracing fixes n."""
    q = constant(q, x.dtype)
    rows = x.flatten() if dim is None else at_least_1d(x).movedim(dim, -1)
    count = (rows == rows).long().sum(-1, keepdim=True)
    rank = clamp(q.flatten() * (count - 1).to(x.dtype), 0)
    if g.call.op.overloadpacket is aten.quantile:
        rank = where(count < rows.size(-1), count.to(x.dtype), rank)  # the first NaN
    rank = {"lower": rank.floor, "higher": rank.ceil, "nearest": rank.round}.get(
        interpolation, lambda: rank
    )()
    ordered = sort(rows)[0]
    low, high = (ordered.gather(-1, end.long()) for end in (rank.floor(), rank.ceil()))
    if interpolation in ("linear", "midpoint"):
        low = low + (high - low) * (rank - rank.floor() if interpolation == "linear" else 0.5)
    axes = x.axes(dim)
    kept = [1 if d in axes else n for d, n in enumerate(x.shape) if keepdim or d not in axes]
    return low.movedim(-1, 0).reshape(*q.shape, *kept)
