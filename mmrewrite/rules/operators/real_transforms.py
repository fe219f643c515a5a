"""Fourier transforms for a runtime that has only the one of real signals, or none at all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import aten, decomposition_elsewhere, static
from mmrewrite.torch_compat.decomposing import lifted, without_tracing
from mmrewrite.torch_compat.layouts import as_complex

_ONE_MATRIX = 512  # a longer transform is split in two, if its length has a factor
_LARGEST_MATRIX = 4096


def _scaled(x: Tensor, lengths: Sequence[Any], scaling: int) -> Tensor:
    """`scaling` is 0 for none, 1 for the square root of the count, and 2 for the count."""
    count = math.prod(lengths)
    count = count if static(count) else x.new_full((), count)
    return x / count ** (scaling / 2) if scaling else x


def _mirrored(n: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """For each bin, the one of the first half that it equals, and -1 where that is conjugated."""
    k = torch.arange(n, device=like.device)
    return torch.minimum(k, n - k), (k <= n // 2).to(like.dtype) * 2 - 1


def _transform(pairs: Tensor, dim: int, forward: bool) -> Tensor:
    """F(a + i b) = F(a) + i F(b), and a real signal's spectrum is its own conjugate, mirrored."""
    bins, sign = _mirrored(pairs.shape[dim], pairs)
    signals = pairs.movedim(-1, 0).movedim(dim + 1, -1).contiguous()
    half = torch.view_as_real(aten._fft_r2c(signals, [signals.ndim - 1], 0, True))
    whole = half.index_select(-2, bins)
    re, im = whole[..., 0], whole[..., 1] * (sign if forward else -sign)
    return torch.stack([re[0] - im[1], im[0] + re[1]], -1).movedim(-2, dim)


@decomposition_elsewhere("_fft_c2c")
def complex_transform_by_real(
    call: OperatorCall, z: Tensor, dims: list[int], scaling: int, forward: bool
) -> Tensor:
    pairs = torch.view_as_real(z)
    for dim in dims:
        pairs = _transform(pairs, dim, forward)
    return as_complex(_scaled(pairs, [z.shape[dim] for dim in dims], scaling))


@decomposition_elsewhere("_fft_c2r")
def inverse_transform_by_real(
    call: OperatorCall, z: Tensor, dims: list[int], scaling: int, n: Any
) -> Tensor:
    """A real signal is the Hartley transform of re - im of its spectrum."""
    pairs = torch.view_as_real(z)
    for dim in dims[:-1]:
        pairs = _transform(pairs, dim, forward=False)
    bins, sign = _mirrored(n, pairs)
    sign = sign * ((bins > 0) & (bins * 2 < n))  # a bin that is its own mirror image is real
    pairs = pairs.movedim(dims[-1], -2).index_select(-2, bins)
    hartley = pairs[..., 0] - pairs[..., 1] * sign
    half = torch.view_as_real(aten._fft_r2c(hartley, [hartley.ndim - 1], 0, True))
    whole = half.index_select(-2, bins)
    x = (whole[..., 0] - whole[..., 1] * sign).movedim(-1, dims[-1])
    return _scaled(x, [x.shape[dim] for dim in dims], scaling)


def _is_compound(call: OperatorCall) -> bool:
    return len(call.dim) > 1 or not call.onesided


@decomposition_elsewhere("_fft_r2c", when=_is_compound)
@decomposition_elsewhere("_fft_r2c", "executorch", when=lambda c: not c.onesided, fallback=False)
def real_transform_by_axes(
    call: OperatorCall, x: Tensor, dims: list[int], scaling: int, onesided: bool
) -> Tensor:
    pairs = torch.view_as_real(aten._fft_r2c(x, dims[-1:], 0, True))
    if not onesided:
        bins, sign = _mirrored(x.shape[dims[-1]], x)
        pairs = pairs.movedim(dims[-1], -2).index_select(-2, bins)
        pairs = (pairs * torch.stack([sign.abs(), sign], -1)).movedim(-2, dims[-1])
    for dim in dims[:-1]:
        pairs = _transform(pairs, dim, forward=True)
    return as_complex(_scaled(pairs, [x.shape[dim] for dim in dims], scaling))


def _roots(rows: int, columns: int, n: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The parts of exp(-2 pi i row column / n), computed at export."""
    with without_tracing():
        turns = torch.outer(torch.arange(rows), torch.arange(columns)) % n
        angles = turns.double() * (-2 * math.pi / n)
        re, im = angles.cos().to(like.dtype), angles.sin().to(like.dtype)
    return lifted(re, like.device), lifted(im, like.device)


def _in_two_steps(x: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Cooley and Tukey: transform the columns, turn each element, and transform the rows."""
    table = x.unflatten(-1, (rows, columns)).mT
    re, im = (table @ part for part in _roots(rows, rows, rows, x))
    c, s = _roots(columns, rows, rows * columns, x)
    re, im = (re * c - im * s).mT, (re * s + im * c).mT
    c, s = _roots(columns, columns // 2 + 1, columns, x)
    return (re @ c - im @ s).mT.flatten(-2), (re @ s + im @ c).mT.flatten(-2)


@decomposition_elsewhere("_fft_r2c")
def real_transform_by_products(
    call: OperatorCall, x: Tensor, dims: list[int], scaling: int, _: bool
) -> Any:
    n, x = x.shape[dims[0]], x.movedim(dims[0], -1)
    if not static(n):
        return NotImplemented
    rows = max(k for k in range(1, math.isqrt(n) + 1) if n % k == 0) if n > _ONE_MATRIX else 1
    if n // rows > _LARGEST_MATRIX:
        return NotImplemented
    if rows == 1:
        parts = [x @ part for part in _roots(n, n // 2 + 1, n, x)]
    else:
        parts = [part[..., : n // 2 + 1] for part in _in_two_steps(x, rows, n // rows)]
    return as_complex(_scaled(torch.stack(parts, -1), [n], scaling).movedim(-2, dims[0]))
