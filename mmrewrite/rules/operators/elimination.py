"""LU and Cholesky factors, and the inverses, solutions and determinants that follow from them.

Each is an ONNX Loop in float64, one step for each column. Where PyTorch raises an error for a
singular matrix, the file gives infinities or NaN.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from mmrewrite.onnx.builder import (
    Builder,
    Size,
    Value,
    arange,
    cat,
    full,
    loop,
    minimum,
    stack,
    where,
)
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import (
    NAN,
    aten,
    decomposition,
    translation,
    translation_elsewhere,
)
from mmrewrite.rules.operators.matrices import (
    batched,
    diagonal_of,
    eye,
    first_true,
    nonzero_or_one,
    rows_of,
    substitute,
    tril,
    triu,
)


class Factors(NamedTuple):
    """a[order] = lower @ upper. `pivots` are the same row swaps as LAPACK writes them."""

    lower: Value
    upper: Value
    order: Value
    pivots: Value

    @property
    def diagonal(self) -> Value:
        return diagonal_of(self.upper, self.pivots.size(-1))

    def packed(self) -> Value:
        rows, columns, k = self.lower.size(-2), self.upper.size(-1), self.pivots.size(-1)
        return tril(self.lower, -1).pad(-1, 0, columns - k) + self.upper.pad(-2, 0, rows - k)

    def solve(self, b: Value) -> Value:
        b = rows_of(batched(b, self.lower), self.order)
        return substitute(self.upper, substitute(self.lower, b, False, unit=True), True)


def _swapped(order: Value, rows: Value, j: Value, other: Value) -> Value:
    here, there = order.take(-1, j).unsqueeze(-1), order.gather(-1, other)
    return where(rows == j, there, where(rows == other, here, order))


def factor(a: Value) -> Factors:
    """Gaussian elimination with partial pivoting. Rows stay in place, and a used one becomes 0."""
    a, rows, n = a.double(), arange(a.size(-2)), a.size(-1)

    def eliminate(j: Value, a: Value, order: Value) -> tuple[Value, ...]:
        column = a.take(-1, j)
        best = where(rows >= j, column.gather(-1, order).abs(), -1).argmax(-1, keepdim=True)
        row = order.gather(-1, best)
        lower = where(rows == row, 1, column / nonzero_or_one(column.gather(-1, row)))
        upper = a.gather(-2, row.unsqueeze(-1).expand(n))
        rest = a - lower.unsqueeze(-1) * upper
        return rest, _swapped(order, rows, j, best), lower, upper.squeeze(-2), best.squeeze(-1)

    start = rows.expand(*a.shape[:-1])
    _, order, lower, upper, best = loop(minimum(a.size(-2), n), eliminate, a, start)
    lower, upper = rows_of(lower.movedim(0, -1), order), triu(upper.movedim(0, -2))
    return Factors(lower, upper, order, best.movedim(0, -1) + 1)


def _order_of(pivots: Value, count: Size) -> Value:
    rows, swaps = arange(count), pivots.long() - 1

    def swap(j: Value, order: Value) -> list[Value]:
        return [_swapped(order, rows, j, swaps.take(-1, j).unsqueeze(-1))]

    return loop(pivots.size(-1), swap, rows.expand(*pivots.shape[:-1], 1))[0]


def _permutation(order: Value) -> Value:
    return order.unsqueeze(-2) == arange(order.size(-1)).unsqueeze(-1)


def _pivots(call: OperatorCall) -> bool:
    return bool(call.pivot)


@decomposition("_linalg_check_errors")
def no_singularity_error(call: OperatorCall, *args: Any, **kwargs: Any) -> None:
    call.note("ONNX can't raise an error: a singular matrix gives infinities or NaN.")


@translation("linalg_lu_factor_ex", when=_pivots)
def lu_packed(g: Builder, a: Value, **_: Any) -> Any:
    factors = factor(a)
    return factors.packed(), factors.pivots, first_true(factors.diagonal == 0)


@translation("linalg_lu", when=_pivots)
def lu_separate(g: Builder, a: Value) -> Any:
    factors = factor(a)
    return _permutation(factors.order), factors.lower, factors.upper


@translation("lu_unpack")
def lu_unpacked(g: Builder, packed: Value, pivots: Value, data: bool, order: bool) -> Any:
    m, n = packed.shape[-2:]
    k, nothing = minimum(m, n), full([0], 0, packed.dtype)
    return (
        _permutation(_order_of(pivots, m)) if order else nothing,
        tril(packed, -1).slice(-1, 0, k) + eye(m, k) if data else nothing,
        triu(packed).slice(-2, 0, k) if data else nothing,
    )


@translation("linalg_lu_solve")
def solve_from_lu(g: Builder, lu: Value, pivots: Value, b: Value, left: bool, adjoint: bool) -> Any:
    lu, b = lu.double(), (b if left else b.mT).double()
    order = _order_of(pivots, lu.size(-1))
    if left != adjoint:
        x = Factors(lu, lu, order, pivots).solve(b)
    else:
        x = substitute(lu.mT, substitute(lu.mT, b, False), True, unit=True)
        x = rows_of(x, order.scatter(-1, order, arange(lu.size(-1)).expand_as(order)))
    return x if left else x.mT


def _as_real(z: Value) -> Value:
    """[[re, -im], [im, re]] multiplies as the complex matrix does."""
    re, im = z.take(-1, 0), z.take(-1, 1)
    return cat([cat([re, -im], -1), cat([im, re], -1)], -2)


def _solve(a: Value, b: Value, is_complex: bool) -> tuple[Value, Factors]:
    factors = factor(_as_real(a) if is_complex else a)
    if not is_complex:
        return factors.solve(b.double()), factors
    x, n = factors.solve(cat([b.take(-1, 0), b.take(-1, 1)], -2).double()), a.size(-2)
    return stack([x.slice(-2, 0, n), x.slice(-2, n)], -1), factors


@translation("_linalg_solve_ex", numbers="both")
def solve_by_lu(g: Builder, a: Value, b: Value, left: bool, **_: Any) -> Any:
    is_complex = a.is_complex
    columns = -1 - is_complex
    is_vector = g.results[0].ndim < g.call.A.ndim
    b = b.unsqueeze(columns) if is_vector else b
    if not left:
        a, b = a.movedim(columns, columns - 1), b.movedim(columns, columns - 1)
    x, factors = _solve(a, b, is_complex)
    x = x if left else x.movedim(columns, columns - 1)
    x = x.squeeze(columns) if is_vector else x
    return x, factors.packed(), factors.pivots, first_true(factors.diagonal == 0)


@translation("linalg_inv_ex", numbers="both")
def invert_by_lu(g: Builder, a: Value, **_: Any) -> Any:
    identity = eye(a.size(-2), a.size(-2))
    identity = identity.unsqueeze(-1).pad(-1, 0, 1) if a.is_complex else identity
    x, factors = _solve(a, identity, a.is_complex)
    return x, first_true(factors.diagonal == 0)


@translation("linalg_solve_triangular")
def solve_triangle(
    g: Builder, t: Value, b: Value, upper: bool, left: bool, unitriangular: bool
) -> Any:
    if left:
        return substitute(t.double(), b.double(), upper, unitriangular)
    return substitute(t.double().mT, b.double().mT, not upper, unitriangular).mT


@translation("triangular_solve.default")
def solve_triangle_legacy(
    g: Builder, b: Value, t: Value, upper: bool, flip: bool, unit: bool
) -> Any:
    x = substitute((t.mT if flip else t).double(), b.double(), upper != flip, unit)
    return x, batched(t, b)


def _determinant(a: Value) -> tuple[Value, Value, Factors]:
    """Return the sign and the logarithm of the magnitude."""
    if a.dims[-1] == 0:
        a = batched(eye(1, 1), a)
    factors = factor(a)
    swaps = (factors.pivots != arange(a.size(-1)) + 1).double()
    sign = (factors.diagonal.sign() * (1 - 2 * swaps)).prod(-1)
    return sign, factors.diagonal.abs().log().sum(-1), factors


@translation("_linalg_slogdet")
def signed_log_determinant(g: Builder, a: Value) -> Any:
    sign, log, factors = _determinant(a)
    return sign, log, factors.packed(), factors.pivots


@translation("logdet")
@translation("linalg_det det", when=lambda call: call.input.dtype is torch.float64)
@translation_elsewhere("linalg_det det")
def determinant_by_lu(g: Builder, a: Value) -> Value:
    """Stock's log(det(a)) overflows from about 100 rows on, and Det is for float32 only."""
    sign, log, _ = _determinant(a)
    return where(sign < 0, NAN, log) if g.call.op is aten.logdet.default else sign * log.exp()


@translation("linalg_cholesky_ex")
def cholesky_factor(g: Builder, a: Value, upper: bool, **options: Any) -> Any:
    rows = arange(a.size(-1))

    def eliminate(j: Value, a: Value) -> tuple[Value, ...]:
        column = a.take(-1, j)
        pivot = column.take(-1, j)
        column = where(rows >= j, column / pivot.sqrt().unsqueeze(-1), 0)
        return a - column.unsqueeze(-1) * column.unsqueeze(-2), column, pivot

    _, columns, pivots = loop(a.size(-1), eliminate, (a.mT if upper else a).double())
    return columns.movedim(0, -2 if upper else -1), first_true(~(pivots.movedim(0, -1) > 0))


@translation("cholesky_solve")
def solve_from_cholesky(g: Builder, b: Value, t: Value, upper: bool) -> Value:
    lower = (t.mT if upper else t).double()
    return substitute(lower.mT, substitute(lower, b.double(), False), True)


@translation("cholesky_inverse")
def invert_from_cholesky(g: Builder, t: Value, upper: bool) -> Value:
    inverse = substitute((t.mT if upper else t).double(), eye(t.size(-1), t.size(-1)), False)
    return inverse.mT @ inverse
