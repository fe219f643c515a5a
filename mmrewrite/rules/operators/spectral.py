"""Singular values and symmetric eigenvalues by Jacobi rotations, and what is built on them.

Disjoint pairs of rows rotate at once, in a Loop in float64 that ends when all are orthogonal.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from mmrewrite.onnx.builder import (
    Builder,
    Size,
    Value,
    arange,
    constant,
    full,
    loop,
    maximum,
    minimum,
    sort,
    stack,
    where,
)
from mmrewrite.rules.operators.common import clamp, known, translation
from mmrewrite.rules.operators.matrices import (
    batched,
    diagonal_of,
    eye,
    nonzero_or_one,
    rows_of,
    symmetric,
)
from mmrewrite.rules.operators.reflections import times_q, triangularise

_MOST_SWEEPS = 30  # about ten are needed at 500 rows
_SIGNS = "The sign of each vector is arbitrary, and may differ from PyTorch's."


def _tournament(count: Size) -> Value:
    """The reordering under which neighbours (0, 1), (2, 3), ... go through every pair."""
    i = arange(count)
    odd = where(i == count - 1, maximum(count - 2, 1), i + 2)
    return where(i == 0, 0, where(i == 2, 1, where(i % 2 == 1, odd, i - 2)))


def _rotations(pairs: Value, tolerance: float) -> tuple[Value, Value]:
    """The 2x2 rotation that makes each pair of rows orthogonal, and whether any is needed."""
    gram = (pairs @ pairs.mT).flatten(-2)
    first, cross, second = (gram.take(-1, index) for index in (0, 1, 3))
    needed = (cross * cross > first * second * tolerance**2) & (minimum(first, second) > 1e-30)
    gap = (second - first) * 0.5
    root = (gap * gap + cross * cross).sqrt()
    tangent = where(needed, cross / where(gap < 0, gap - root, gap + root), 0)
    cosine = 1 / (tangent * tangent + 1).sqrt()
    sine = tangent * cosine
    return stack([stack([cosine, -sine], -1), stack([sine, cosine], -1)], -2), needed.any()


def _orthogonalise(g: Builder, *matrices: Value) -> list[Value]:
    """Rotate the rows of all the matrices alike, until those of the first are orthogonal."""
    tolerance = 1e-14 if g.call.input.dtype is torch.float64 else 1e-8
    g.note(f"Iterated until the vectors are orthogonal to {tolerance:g}.")
    *batch, n, _ = matrices[0].shape
    half, widths = (n + 1) // 2, [matrix.size(-1) for matrix in matrices]
    order = _tournament(2 * half)

    def rotate(_: Value, moved: Value, *state: Value) -> list[Value]:
        pairs = [x.reshape(*batch, half, 2, w) for x, w in zip(state, widths, strict=True)]
        rotations, needed = _rotations(pairs[0], tolerance)
        return [moved | needed, *((rotations @ x).flatten(-3, -2).take(-2, order) for x in pairs)]

    def sweep(_: Value, __: Value, *state: Value) -> list[Value]:
        return loop(2 * half - 1, rotate, constant(False), *state)

    padded = [matrix.pad(-2, 0, 2 * half - n) for matrix in matrices]
    _, *state = loop(_MOST_SWEEPS, sweep, constant(True), *padded, until=lambda moved, *_: ~moved)
    return [matrix.slice(-2, 0, n) for matrix in state]


def _scale_of(a: Value) -> Value:
    return nonzero_or_one((a * a).sum([-2, -1], keepdim=True).sqrt())


def _is_wide(a: Value) -> bool:
    """Fewer rows rotate if a wide matrix is transposed. Either way gives the same result."""
    m, n = a.dims[-2:]
    return m is not None and (n is None or m < n)


def _singular(g: Builder, a: Value, vectors: bool = True) -> list[Value]:
    """Return s, then w and v with a = w' v: the rows of w are orthogonal, with lengths s."""
    a, (m, n) = a.double(), a.shape[-2:]
    scale, k = _scale_of(a), minimum(m, n)
    extra = [batched(eye(n, n), a)] if vectors else []
    w, *v = _orthogonalise(g, (a / scale).mT.shaped([*a.dims[:-2], n, m]), *extra)
    w = w * scale
    s, order = sort((w * w).sum(-1).sqrt(), descending=True)
    return [s.slice(-1, 0, k), rows_of(w, order).slice(-2, 0, k), *(rows_of(x, order) for x in v)]


def _svd(g: Builder, a: Value, complete: bool) -> tuple[Value, Value, Value]:
    """A QR of w gives U even where a singular value is 0 and w has no direction."""
    if _is_wide(a) and not _is_wide(a.mT):
        u, s, vh = _svd(g, a.mT, complete)
        return vh.mT, s, u.mT
    s, w, v = _singular(g, a)
    m, k = a.size(-2), minimum(*a.shape[-2:])
    width = m if complete else k
    r, vectors, factors = triangularise(w.mT)
    signs = where(diagonal_of(r, k) < 0, -1.0, 1.0).pad(-1, 0, width - k, 1)
    u = times_q(vectors, factors, eye(m, width)) * signs.unsqueeze(-2)
    return u, s, v if complete else v.slice(-2, 0, k)


def _svd_shapes(a: torch.Tensor, complete: bool, vectors: bool, **_: Any) -> Any:
    *batch, m, n = a.shape
    k = torch.sym_min(m, n)
    u = a.new_empty((*batch, m, m if complete else k) if vectors else 0)
    vh = a.new_empty((*batch, n if complete else k, n) if vectors else 0)
    return u, a.new_empty(*batch, k), vh


@translation("_linalg_svd", shapes=_svd_shapes)
def jacobi_svd(g: Builder, a: Value, complete: bool, vectors: bool, **_: Any) -> Any:
    if vectors:
        g.note(_SIGNS)
        return _svd(g, a, complete)
    nothing = full([0], 0, a.dtype)
    return nothing, _singular(g, a.mT if _is_wide(a) else a, False)[0], nothing


@translation("_linalg_eigh")
def jacobi_eigh(g: Builder, a: Value, triangle: str, vectors: bool) -> Any:
    """a / |a| + 2 is positive definite, so its orthogonalised rows are its eigenvectors."""
    n = a.size(-1)
    a = symmetric((a if triangle.upper() == "L" else a.mT).double()).shaped(a.dims)
    scale = _scale_of(a)
    (w,) = _orthogonalise(g, (a / scale + 2 * eye(n, n)).shaped(a.dims))
    w = w / (w * w).sum(-1, keepdim=True).sqrt()
    values, order = sort((w @ a * w).sum(-1))
    if not vectors:
        return values, full([0], 0, a.dtype)
    g.note(_SIGNS)
    return values, rows_of(w, order).mT


def _pseudo_inverse(g: Builder, a: Value, absolute: Any, relative: Any) -> list[Value]:
    """Return the pseudo-inverse, the singular values, and which of them count."""
    wide = _is_wide(a)
    s, w, v = _singular(g, a.mT if wide else a)
    cutoff = maximum(absolute, relative * s.take(-1, 0)).unsqueeze(-1)
    kept = s > cutoff
    inverse = v.slice(-2, 0, s.size(-1)).mT @ (w * where(kept, 1 / (s * s), 0).unsqueeze(-1))
    return [inverse.mT if wide else inverse, s, kept]


def _default_tolerance(a: Value) -> Value:
    return constant(maximum(*a.shape[-2:])) * torch.finfo(a.dtype).eps


@translation("linalg_pinv.atol_rtol_tensor", shapes=lambda a, **_: a.new_empty(a.mT.shape))
def pseudo_inverse(g: Builder, a: Value, atol: Any, rtol: Any, hermitian: bool) -> Value:
    absolute = constant(0.0 if atol is None else atol, torch.float64)
    relative = where(absolute > 0, 0, _default_tolerance(a)) if rtol is None else rtol.double()
    a = symmetric(a).shaped(a.dims) if hermitian else a
    return _pseudo_inverse(g, a, absolute, relative)[0]


def _is_vector(a: torch.Tensor, b: torch.Tensor) -> bool:
    return b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])


def _lstsq_shapes(a: torch.Tensor, b: torch.Tensor, _: Any, driver: str | None) -> Any:
    (m, n), driver = a.shape[-2:], driver or "gelsy"
    columns = b.unsqueeze(-1) if _is_vector(a, b) else b
    x = a.new_empty(a.mT.shape) @ columns
    return (
        x.squeeze(-1) if _is_vector(a, b) else x,
        x.sum(-2) if driver != "gelsy" and not known(m <= n) else a.new_empty(0),
        a.new_empty(0 if driver == "gels" else x.shape[:-2], dtype=torch.int64),
        a.new_empty((*x.shape[:-2], torch.sym_min(m, n)) if driver in ("gelsd", "gelss") else 0),
    )


@translation("linalg_lstsq", shapes=_lstsq_shapes)
def least_squares(g: Builder, a: Value, b: Value, rcond: float | None, driver: str | None) -> Any:
    is_vector = g.results[0].ndim < a.ndim
    b = (b.unsqueeze(-1) if is_vector else b).double()
    if rcond is not None and rcond < 0:
        rcond = torch.finfo(a.dtype).eps / 2
    relative = 0.0 if driver == "gels" else _default_tolerance(a) if rcond is None else rcond
    inverse, s, kept = _pseudo_inverse(g, a, 0.0, relative)
    x = inverse @ b
    error, batch = a.double() @ x - b, x.shape[:-2]
    extras = [(error * error).sum(-2), kept.long().sum(-1).expand(*batch), s.expand(*batch, 1)]
    if driver in ("gelsd", "gelss"):
        g.note("The residuals are always given, where PyTorch omits them below full rank.")
    return x.squeeze(-1) if is_vector else x, *(
        full([0], 0, a.dtype) if like.ndim == 1 and known(like.shape[0] == 0) else value
        for value, like in zip(extras, g.results[1:], strict=True)
    )


@translation("linalg_polar")
def polar_factors(g: Builder, a: Value) -> Any:
    u, s, vh = _svd(g, a, False)
    return u @ vh, vh.mT @ (vh * s.unsqueeze(-1))


@translation("linalg_matrix_sqrth")
def symmetric_root(g: Builder, a: Value) -> Value:
    values, vectors = jacobi_eigh(g, a, "L", True)
    return (vectors * clamp(values, 0).sqrt().unsqueeze(-2)) @ vectors.mT


@translation("linalg_matrix_exp", shapes=lambda a: a.new_empty(a.shape))
def matrix_exponential(g: Builder, a: Value) -> Value:
    """exp(a) = exp(a / 2**k) ** (2**k), with k chosen for 16 Taylor terms to be exact."""
    a, identity = a.double(), eye(a.size(-1), a.size(-1))
    norm = a.abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    halvings = where(norm > 0.5, clamp((norm.log() / math.log(2)).ceil() + 1, high=1024), 0)
    small = a / 2.0**halvings
    (x,) = loop(16, lambda j, x: [small @ x / (16 - j).double() + identity], batched(identity, a))
    most = halvings.flatten().pad(0, 0, 1).amax().long()
    return loop(most, lambda j, x: [where(j.double() < halvings, x @ x, x)], x)[0]
