"""What the linear algebra rules share. A matrix is the last two axes; the rest is its batch."""

from __future__ import annotations

import torch

from mmrewrite.onnx.builder import Size, Value, arange, constant, loop, where
from mmrewrite.onnx.builder.value import emit


def eye(rows: Size, columns: Size) -> Value:
    return (arange(rows).unsqueeze(-1) == arange(columns)).double()


def batched(matrix: Value, like: Value) -> Value:
    """Broadcast `matrix` over the batch of `like`."""
    return matrix.expand(*like.shape[:-2], 1, 1)


def tril(a: Value, diagonal: int = 0) -> Value:
    return emit("Trilu", a, constant(diagonal), upper=False).shaped(a.dims)


def triu(a: Value, diagonal: int = 0) -> Value:
    return emit("Trilu", a, constant(diagonal), upper=True).shaped(a.dims)


def symmetric(a: Value) -> Value:
    """The symmetric matrix with the lower triangle of `a`."""
    return tril(a) + tril(a, -1).mT


def diagonal_of(a: Value, count: Size) -> Value:
    index = arange(count).unsqueeze(0).expand(*a.shape[:-2], 1, 1)
    return a.slice(-1, 0, count).gather(-2, index).squeeze(-2)


def rows_of(a: Value, order: Value) -> Value:
    """The rows of `a` in the given order, one order for each matrix."""
    return a.gather(-2, order.unsqueeze(-1).expand(*a.shape[:-2], 1, a.size(-1)))


def first_true(flags: Value) -> Value:
    """LAPACK's `info`: the 1-based position of the first failure, or 0."""
    return flags.to(torch.int32).pad(-1, 1, 0).argmax(-1)


def nonzero_or_one(x: Value) -> Value:
    return where(x == 0, 1, x)


def substitute(t: Value, b: Value, upper: bool, unit: bool = False) -> Value:
    """Solve t x = b, reading only one triangle of `t`."""
    if upper:
        return substitute(t.flip(-1).flip(-2), b.flip(-2), False, unit).flip(-2)
    n = t.size(-1)
    below, diagonal = tril(t, -1), diagonal_of(t, n).unsqueeze(-1)

    def eliminate(j: Value, rest: Value) -> tuple[Value, Value]:
        x = rest.take(-2, j) if unit else rest.take(-2, j) / diagonal.take(-2, j)
        return rest - below.take(-1, j).unsqueeze(-1) * x.unsqueeze(-2), x

    return loop(n, eliminate, batched(b, t))[1].movedim(0, -2)
