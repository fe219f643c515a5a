"""Functions of several values, and ONNX's loops and branches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.builder.value import (
    CURRENT,
    Size,
    Value,
    broadcast,
    constant,
    emit,
    promote,
    sizes,
)

__all__ = ["constant"]


def where(condition: Value, yes: Any, no: Any) -> Value:
    """Return `yes` where `condition` holds, and `no` elsewhere. Either may be a number."""
    yes, no = promote(yes, no)
    if yes.dtype is torch.bool:
        return (condition & yes) | (~condition & no)
    ndim = max(condition.ndim, yes.ndim, no.ndim)
    return emit("Where", condition, yes, no, dtype=yes.dtype, ndim=ndim)


def maximum(a: Any, b: Any) -> Any:
    """Return the larger of each pair. Two Python numbers give a Python number."""
    return broadcast("Max", a, b) if isinstance(a, Value) or isinstance(b, Value) else max(a, b)


def minimum(a: Any, b: Any) -> Any:
    """Return the smaller of each pair. Two Python numbers give a Python number."""
    return broadcast("Min", a, b) if isinstance(a, Value) or isinstance(b, Value) else min(a, b)


def cat(values: Sequence[Value], dim: int = 0) -> Value:
    """Join values along an existing axis, in their common dtype."""
    return emit("Concat", *promote(*values), axis=dim)


def stack(values: Sequence[Value], dim: int = 0) -> Value:
    """Join values along a new axis, in their common dtype."""
    return cat([value.unsqueeze(dim) for value in values], dim)


def arange(stop: Size) -> Value:
    """Return 0, 1, ..., `stop` - 1 in int64."""
    bounds = (constant(bound, torch.int64) for bound in (0, stop, 1))
    return emit("Range", *bounds).shaped([stop])


def full(shape: Sequence[Size], fill: Any, dtype: torch.dtype) -> Value:
    """Return a value of this shape and dtype, filled with a number."""
    return constant(fill, dtype).expand(*shape).shaped(shape)


def topk(x: Value, k: Size, dim: int, largest: bool) -> tuple[Value, Value]:
    """Return the first `k` of `sort`. ONNX's TopK alone leaves the place of NaN undefined."""
    key = x.to(torch.int32) if x.dtype is torch.bool else x
    if x.dtype.is_floating_point:
        below_nan = torch.finfo(torch.float64).max if x.dtype is torch.float64 else 1e39
        key = where(x.isnan(), torch.inf, minimum(x.double(), below_nan))
    # A backend's rule on TopK needs the rank. A rule that runs on tensors has no ONNX values.
    if isinstance(key.onnx, ir.Value) and key.onnx.shape is None:
        key.onnx.shape = ir.Shape([None] * x.ndim)
    dtypes = [key.dtype, torch.int64]
    _, index = emit("TopK", key, sizes([k]), axis=dim, largest=largest, dtype=dtypes)
    return x.gather(dim, index), index


def sort(x: Value, dim: int = -1, descending: bool = False) -> tuple[Value, Value]:
    """Return the values of a stable sort and their indices. NaN is the largest, as in torch."""
    return topk(x, x.size(dim), dim, descending)


def loop(
    count: Size,
    body: Callable[..., Sequence[Value]],
    *state: Value,
    until: Callable[..., Value] | None = None,
) -> list[Value]:
    """Run `state = body(step, *state)` `count` times, or until `until(*state)` holds after a step.

    Returns the last state. Whatever else the body returns follows it, stacked along a new first
    axis. The graph has one copy of the body, however large `count` is.
    """
    g = CURRENT.get()

    def step(index: Value, going: Value, *carried: Value) -> list[Value]:
        results = list(body(index, *carried))
        for position, before in enumerate(carried):
            results[position] = results[position].to(before.dtype)
        return [~until(*results[: len(carried)]) if until else going, *results]

    inputs = [g.fresh(torch.int64, 0), g.fresh(torch.bool, 0)]
    graph, (_, *outputs) = g.subgraph(step, inputs + [g.fresh(v.dtype, v.ndim) for v in state])
    return list(
        g.op(
            "Loop",
            constant(count, torch.int64),
            constant(True),
            *state,
            body=graph,
            dtype=[value.dtype for value in outputs],
            ndim=[value.ndim + (i >= len(state)) for i, value in enumerate(outputs)],
        )
    )


def branch(
    condition: Value, yes: Callable[[], Sequence[Value]], no: Callable[[], Sequence[Value]]
) -> list[Value]:
    """Compute only `yes()` or only `no()`, by the 0-d `condition`."""
    g = CURRENT.get()
    (then_graph, outputs), (else_graph, _) = g.subgraph(yes), g.subgraph(no)
    return list(
        g.op(
            "If",
            condition,
            then_branch=then_graph,
            else_branch=else_graph,
            dtype=[value.dtype for value in outputs],
            ndim=[value.ndim for value in outputs],
        )
    )
