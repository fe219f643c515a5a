"""Histograms, runs and repeats, all in linear memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from mmrewrite.onnx.builder import (
    Builder,
    Size,
    Value,
    arange,
    cat,
    constant,
    full,
    maximum,
    minimum,
    where,
)
from mmrewrite.rules.operators.common import translation
from mmrewrite.rules.operators.order import search
from mmrewrite.torch_compat.fake_kernels import new_size


def _tally(bins: Size, index: Value, weights: Value, counted: Value) -> Value:
    """Sum the weights in each bin. What isn't counted goes to a spare bin."""
    totals = full([bins + 1], 0, weights.dtype)
    return totals.scatter(0, where(counted, index, bins), weights, "add").slice(0, 0, bins)


def _extent(x: Value, low: float, high: float, margin: float) -> tuple[Value, Value]:
    """The range of a histogram: the data's own unless given, and widened if it is a point."""
    if low != high:
        return constant(low, x.dtype), constant(high, x.dtype)
    if 0 in x.dims:
        return constant(low - margin, x.dtype), constant(high + margin, x.dtype)
    least, most = x.amin(), x.amax()
    widen = (least == most).to(x.dtype) * margin
    return least - widen, most + widen


@translation("histc", shapes=lambda x, bins, *_: x.new_empty(bins))
def equal_bins(g: Builder, x: Value, bins: int, low: float, high: float) -> Value:
    """Stock compares every element with every edge, and can't take the range from the data."""
    x = x.flatten() if x.dtype.is_floating_point else x.flatten().double()
    least, most = _extent(x, low, high, 1)
    index = minimum(((x - least) * bins / (most - least)).long(), bins - 1)
    return _tally(bins, index, constant(1), (x >= least) & (x <= most))


def _edges(x: Value, bins: int, span: Sequence[float] | None) -> Value:
    """As `linspace` rounds them: from the nearer end."""
    if span and span[0] == span[1]:
        span = (span[0] - 0.5, span[1] + 0.5)
    low, high = span or ((0.0, 1.0) if 0 in x.dims else (0.0, 0.0))
    least, most = _extent(x, low, high, 0.5)
    k, step = arange(bins + 1).to(x.dtype), (most - least) / bins
    return where(k < (bins + 1) // 2, least + step * k, most - step * (bins - k))


def _histogram(columns: list[Value], edges: list[Value], weight: Any, density: bool) -> Value:
    index, counted, volume = constant(0), constant(True), constant(1, columns[0].dtype)
    for x, edge in zip(columns, edges, strict=True):
        bins = edge.size(0) - 1
        index = index * bins + minimum(search(edge, x, right=True), bins) - 1
        counted = counted & (x >= edge.take(0, 0)) & (x <= edge.take(0, -1))
        volume = volume.unsqueeze(-1) * (edge.slice(0, 1) - edge.slice(0, 0, -1))
    weights = constant(1) if weight is None else weight.flatten()
    totals = _tally(volume.numel(), index, weights, counted).to(volume.dtype)
    totals = totals.reshape(*volume.shape)
    return totals / totals.sum() / volume if density else totals


def _histogram_shapes(x: torch.Tensor, bins: Any, **_: Any) -> Any:
    count = bins if isinstance(bins, int) else bins.shape[0] - 1
    return x.new_empty(count), x.new_empty(count + 1)


@translation("histogram", shapes=_histogram_shapes)
def histogram_with_edges(
    g: Builder, x: Value, bins: Any, weight: Any, density: bool, range: Any = None
) -> Any:
    x = x.flatten()
    edges = bins if isinstance(bins, Value) else _edges(x, bins, range)
    return _histogram([x], [edges], weight, density), edges


def _columns(x: Value, count: int) -> list[Value]:
    return [x.take(-1, axis).flatten() for axis in range(count)]


@translation(
    "_histogramdd_bin_edges", shapes=lambda x, bins, **_: [x.new_empty(n + 1) for n in bins]
)
def histogram_edges(g: Builder, x: Value, bins: list[int], range: Any, **_: Any) -> list[Value]:
    return [
        _edges(column, bins[axis], range and range[2 * axis : 2 * axis + 2])
        for axis, column in enumerate(_columns(x, len(bins)))
    ]


@translation(
    "_histogramdd_from_bin_cts _histogramdd_from_bin_tensors",
    shapes=lambda x, bins, **_: x.new_empty([n if type(n) is int else n.numel() - 1 for n in bins]),
)
def joint_histogram(
    g: Builder, x: Value, bins: list[Any], weight: Any, density: bool, range: Any = None
) -> Value:
    edges = bins if isinstance(bins[0], Value) else histogram_edges(g, x, bins, range)
    return _histogram(_columns(x, len(bins)), edges, weight, density)


def _bincount_shapes(x: torch.Tensor, weights: torch.Tensor, _: Any) -> torch.Tensor:
    dtype = torch.float32 if weights.dtype is torch.float32 else torch.float64
    return x.new_empty(new_size(), dtype=dtype)


@translation("bincount", when=lambda call: call.weights is not None, shapes=_bincount_shapes)
def weighted_bincount(g: Builder, x: Value, weights: Value, minlength: Size) -> Value:
    bins = maximum(x.long().pad(0, 0, 1, -1).amax() + 1, minlength)
    return full([bins], 0, g.dtype).scatter(0, x.long(), weights, "add")


@translation("unique_consecutive")
def collapse_runs(g: Builder, x: Value, inverse: bool, counts: bool, dim: int | None) -> Any:
    """Keep each element that differs from the one before. Stock takes only vectors of integers."""
    rows = x.flatten() if dim is None or not x.ndim else x.movedim(dim, 0)
    differs = rows.slice(0, 1) != rows.slice(0, 0, -1)
    differs = differs.flatten(1).any(1) if rows.ndim > 1 else differs
    is_first = differs.pad(0, 1, 0, True).slice(0, 0, rows.size(0))
    starts = is_first.nonzero().squeeze(0)
    values, groups = rows.take(0, starts), is_first.long().cumsum(0) - 1
    ends = cat([starts, constant(rows.size(0)).unsqueeze(0)]).slice(0, 1)
    nothing = full([0], 0, torch.int64)
    return (
        values if dim is None else values.movedim(0, dim),
        groups if dim is not None else groups.reshape(*x.shape) if inverse else nothing,
        ends - starts if counts or dim is not None else nothing,
    )


@translation("repeat_interleave.Tensor")
def repeated_positions(g: Builder, repeats: Value, **_: Any) -> Value:
    """Mark where each run ends and count the marks. Stock builds a matrix of inputs by outputs."""
    total = repeats.long().sum()
    marks = full([total + 1], 0, torch.int64).scatter(0, repeats.long().cumsum(0), 1, "add")
    return marks.cumsum(0).slice(0, 0, -1)
