"""Running maxima, minima, products and log-sums. ONNX has only the running sum."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from mmrewrite.onnx.builder import (
    Builder,
    Value,
    branch,
    cat,
    constant,
    loop,
    maximum,
    where,
)
from mmrewrite.rules.operators.arithmetic import log_add_exp
from mmrewrite.rules.operators.common import (
    INF,
    at_least_1d,
    aten,
    bit_length,
    positions,
    translation,
)


def scan(x: Value, dim: int, combine: Callable[[Value, Value], Value]) -> Value:
    """y[i] = x[0] + ... + x[i] for an associative `combine`, in log n steps and linear memory."""

    def double_reach(_: Value, y: Value, reach: Value) -> tuple[Value, Value]:
        later = combine(y.slice(dim, 0, -reach), y.slice(dim, reach))
        return cat([y.slice(dim, 0, reach), later], dim), reach * 2

    return loop(bit_length(maximum(x.size(dim) - 1, 0)), double_reach, x, constant(1))[0]


def last_marked(marks: Value, dim: int) -> Value:
    """For each element, the position of the last true mark at or before it. The first is marked."""
    count = marks.long().cumsum(dim)
    index = positions(marks, dim).expand_as(marks)
    table = (count * 0).pad(dim, 0, 1).scatter(dim, count * marks.long(), index)
    return table.gather(dim, count)


def _with_indices(x: torch.Tensor, _: int) -> Any:
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int64)


@translation("cummax cummin", shapes=_with_indices)
def running_extreme(g: Builder, x: Value, dim: int) -> Any:
    """A NaN stays for good, and of equal values the last one gives the index."""
    x = at_least_1d(x)
    x = x.to(torch.int32) if x.dtype is torch.bool else x
    sign = 1 if g.call.op.overloadpacket is aten.cummax else -1
    values = scan(x, dim, lambda a, b: g.op("Max" if sign > 0 else "Min", a, b))
    record = x == values
    if x.dtype.is_floating_point:
        spoilt = x.isnan().to(torch.int32).cumsum(dim) > 0
        values = where(spoilt, float("nan"), values)
        record = where(spoilt, x.isnan(), record)
    return values, last_marked(record, dim)


@translation("cumprod")
def running_product(g: Builder, x: Value, dim: int, dtype: Any = None) -> Value:
    """exp(cumsum(log |x|)) in float64 is exact to a float32's last digit; zeros give exp(-inf)."""
    x = at_least_1d(x.to(g.dtype))
    if not x.dtype.is_floating_point or x.dtype is torch.float64:
        return scan(x, dim, lambda a, b: a * b)
    flips = (x < 0).to(torch.int32).cumsum(dim) & 1
    return x.double().abs().log().cumsum(dim).exp().to(x.dtype) * (1 - 2 * flips).to(x.dtype)


@translation("logcumsumexp")
def running_log_sum(g: Builder, x: Value, dim: int) -> Value:
    """Stock subtracts the whole row's maximum, which turns the early terms into -inf."""
    x = at_least_1d(x).double()
    top = x.amax(dim, keepdim=True)
    gap = where(x == -INF, 0.0, top - x)
    narrow = (gap < 80).all() & (top.abs() < INF).all()  # then no term underflows, in any dtype
    return branch(
        narrow,
        lambda: [(x - top).exp().cumsum(dim).log() + top],
        lambda: [scan(x, dim, log_add_exp)],
    )[0]
