"""QR by Householder reflections, with LAPACK's signs. Each is one Loop in float64."""

from __future__ import annotations

from typing import Any

from mmrewrite.onnx.builder import Builder, Value, arange, full, loop, minimum, where
from mmrewrite.rules.operators.common import translation
from mmrewrite.rules.operators.matrices import batched, eye, nonzero_or_one, tril, triu


def _reflected(a: Value, v: Value, tau: Value) -> Value:
    """(1 - tau v v') a."""
    return a - (v * tau).unsqueeze(-1) * (v.unsqueeze(-2) @ a)


def triangularise(a: Value) -> tuple[Value, Value, Value]:
    """Return R, and the vectors (as columns) and factors of the reflections that make it."""
    rows = arange(a.size(-2))

    def clear_column(j: Value, a: Value) -> tuple[Value, ...]:
        column = a.take(-1, j)
        head, below = column.take(-1, j).unsqueeze(-1), where(rows > j, column, 0)
        rest = (below * below).sum(-1, keepdim=True)
        target = (head * head + rest).sqrt() * where(head < 0, 1.0, -1.0)
        tau = where(rest == 0, 0, (target - head) / target)
        v = where(rows == j, 1, below / nonzero_or_one(head - target))
        return _reflected(a, v, tau), v, tau.squeeze(-1)

    r, vectors, factors = loop(minimum(*a.shape[-2:]), clear_column, a.double())
    return triu(r), vectors.movedim(0, -1), factors.movedim(0, -1)


def times_q(vectors: Value, factors: Value, a: Value, transposed: bool = False) -> Value:
    count = factors.size(-1)

    def reflect(step: Value, a: Value) -> list[Value]:
        j = step if transposed else count - 1 - step
        return [_reflected(a, vectors.take(-1, j), factors.take(-1, j).unsqueeze(-1))]

    return loop(count, reflect, batched(a.double(), vectors))[0]


def _vectors_in(packed: Value) -> Value:
    return tril(packed, -1).double() + eye(*packed.shape[-2:])


@translation("geqrf", shapes=lambda a: (a.new_empty(a.shape), a.diagonal(0, -2, -1).clone()))
def qr_packed(g: Builder, a: Value) -> Any:
    r, vectors, factors = triangularise(a)
    return r + tril(vectors, -1).pad(-1, 0, a.size(-1) - factors.size(-1)), factors


@translation("linalg_qr")
def qr_factors(g: Builder, a: Value, mode: str) -> Any:
    r, vectors, factors = triangularise(a)
    width = a.size(-2) if mode == "complete" else minimum(*a.shape[-2:])
    q = full([0], 0, a.dtype) if mode == "r" else times_q(vectors, factors, eye(a.size(-2), width))
    return q, r.slice(-2, 0, width)


@translation("linalg_householder_product")
def product_of_reflections(g: Builder, packed: Value, factors: Value) -> Value:
    return times_q(_vectors_in(packed), factors.double(), eye(*packed.shape[-2:]))


@translation("ormqr")
def multiply_by_q(
    g: Builder, packed: Value, factors: Value, a: Value, left: bool, flip: bool
) -> Any:
    product = times_q(_vectors_in(packed), factors.double(), a if left else a.mT, flip == left)
    return product if left else product.mT
