"""Pairwise distances and covariances, in memory no larger than their results."""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite.onnx.builder import Builder, Value, arange, loop, maximum
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import INF, clamp, decomposition, translation


def _euclidean(a: Value, b: Value) -> Value:
    """|a|**2 + |b|**2 - 2 a.b, in float64 because it cancels for points that are close."""
    a, b = a.double(), b.double().mT
    squares = (a * a).sum(-1, keepdim=True) + (b * b).sum(-2, keepdim=True) - (a * 2) @ b
    return clamp(squares, 0).sqrt()


def _minkowski(a: Value, b: Value, p: float) -> Value:
    """One coordinate at a time, so that no tensor has an axis for both points and for these."""
    b = b.mT

    def add(j: Value, total: Value) -> list[Value]:
        gap = (a.take(-1, j).unsqueeze(-1) - b.take(-2, j).unsqueeze(-2)).abs()
        if p == INF:
            return [maximum(total, gap)]
        return [total + (gap if p == 1 else gap.sign() if p == 0 else gap**p)]

    zeros = a.slice(-1, 0, 0).pad(-1, 0, 1) + b.slice(-2, 0, 0).pad(-2, 0, 1)
    total = loop(a.size(-1), add, zeros)[0]
    return total if p in (0, 1, INF) else total ** (1 / p)


def _distances(a: Value, b: Value, p: float) -> Value:
    return _euclidean(a, b) if p == 2 and a.dtype is not torch.float64 else _minkowski(a, b, p)


def _cdist_shapes(a: torch.Tensor, b: torch.Tensor, *_: Any) -> torch.Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty(*batch, a.shape[-2], b.shape[-2])


@translation("cdist _cdist_forward", shapes=_cdist_shapes)
def cross_distances(g: Builder, a: Value, b: Value, p: float, _: Any) -> Value:
    return _distances(a, b, p)


def _pdist_shapes(x: torch.Tensor, _: float) -> torch.Tensor:
    return x.new_empty(x.shape[0] * (x.shape[0] - 1) // 2)


@translation("pdist _pdist_forward", shapes=_pdist_shapes)
def pair_distances(g: Builder, x: Value, p: float) -> Value:
    rows = arange(x.size(0))
    above = (rows.unsqueeze(-1) < rows).flatten()
    return g.op("Compress", _distances(x, x, p).flatten(), above, axis=0)


@decomposition("cov", shapes=True, numbers="real")
def covariance(
    call: OperatorCall, x: torch.Tensor, correction: int, fweights: Any, aweights: Any
) -> Any:
    """PyTorch's own looks at the values to warn about them, which can't be traced."""
    x = torch.atleast_2d(x if x.is_floating_point() else x.float())
    weights = torch.ones_like(x[0])
    for given in (fweights, aweights):
        weights = weights if given is None else weights * given.to(x.dtype)
    total = weights.sum()
    spent = correction if aweights is None else correction * (weights * aweights).sum() / total
    centred = x - (x * weights).sum(1, keepdim=True) / total
    result = (centred * weights) @ centred.mT / (total - spent).clamp(min=0).to(x.dtype)
    return result[0, 0] if x.shape[0] == 1 else result


@decomposition("corrcoef", shapes=True, numbers="real")
def correlation(call: OperatorCall, x: torch.Tensor) -> torch.Tensor:
    c = covariance(call, x, 1, None, None)
    if c.ndim == 0:
        return c / c
    spread = c.diagonal().sqrt()
    return (c / spread[:, None] / spread).clamp(-1, 1)
