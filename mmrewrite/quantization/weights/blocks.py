"""A matrix in blocks along its rows: W = (code - zero) * scale, with a scale and a zero a block."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_SIZES = (128, 64, 32, 16)
_SHRINKAGE = 0.04  # of a block's range, for each step of `Blocks.clipping`
_CLIPPINGS = 5
_CHUNK = 2**16  # values that stay in the processor's cache
_DAMPING = 0.25  # of a Hessian's mean diagonal. With less, the codes fit only that kind of data.
_PANEL = 64  # columns whose errors are fed forward by one matrix product


class Format(NamedTuple):
    """The bits of a code, and the number of codes in a block."""

    bits: int
    size: int

    def fitting(self, width: int) -> Format:
        """Return this format, with shorter blocks if those store rows of `width` in fewer bytes."""
        sizes = (size for size in _SIZES if size <= self.size)
        return Format(self.bits, min(sizes, key=lambda size: Format(4, size).row_bytes(width)))

    def row_bytes(self, width: int) -> int:
        """Return the bytes of a row's codes, float32 scales and zero points."""
        count = -(-width // self.size)
        return count * (self.size * self.bits // 8 + 4) + -(-count * self.bits // 8)


def in_blocks(matrix: Tensor, size: int) -> Tensor:
    """Split the last axis into blocks. The last of them is filled up with zeros."""
    if missing := -matrix.shape[-1] % size:
        matrix = torch.nn.functional.pad(matrix, (0, missing))
    return matrix.reshape(*matrix.shape[:-1], matrix.shape[-1] // size, size)


@dataclass(frozen=True, eq=False)
class Blocks:
    """`codes` are rows x blocks x size, and the other tensors rows x blocks x 1.

    `clipping` says by how many steps each block's grid is narrower than its values' range.
    """

    bits: int
    width: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor
    clipping: Tensor

    @classmethod
    def nearest(cls, matrix: Tensor, form: Format, clipping: Tensor | None = None) -> Blocks:
        """Round each value to the nearest point of its block's grid."""
        bits, size = form
        parts, given = [], torch.zeros(len(matrix), 1, 1) if clipping is None else clipping
        for rows, steps in zip(_chunks(matrix), given.split(_step(matrix)), strict=True):
            values = in_blocks(rows, size)
            scales, zeros = _grid(*_range(values), bits, steps.float())
            codes = (values / scales).round_().add_(zeros).clamp_(0, 2**bits - 1)
            parts.append((codes.byte(), scales, zeros.byte(), steps.byte().expand_as(zeros)))
        return cls(bits, matrix.shape[1], *map(torch.cat, zip(*parts, strict=True)))

    @property
    def format(self) -> Format:
        return Format(self.bits, self.codes.shape[2])

    def rows(self, start: int, count: int) -> Blocks:
        """Return a view of some rows."""
        tensors = (self.codes, self.scales, self.zeros, self.clipping)
        return Blocks(self.bits, self.width, *(x[start : start + count] for x in tensors))

    def first_column(self) -> Tensor:
        return (self.codes[:, 0, 0].float() - self.zeros[:, 0, 0]) * self.scales[:, 0, 0]

    def values(self) -> Tensor:
        """Return the matrix that the blocks stand for."""
        values = self.codes.float().sub_(self.zeros).mul_(self.scales)
        return values.flatten(1)[:, : self.width].contiguous()


def round_matrix(matrix: Tensor, form: Format, hessian: Tensor | None = None) -> Blocks:
    """Round `matrix`, with the least error in x @ matrix.T that can be found if `hessian` is x'x.

    At 8 bits, neither clipping nor error feedback gains anything that can be measured.
    """
    if form.bits == 8:
        return Blocks.nearest(matrix, form)
    if hessian is None or not hessian.trace() > 0 or not hessian.isfinite().all():
        return Blocks.nearest(matrix, form, _clipping(matrix, form, torch.ones(matrix.shape[1])))
    hessian = hessian / hessian.diagonal().mean()
    hessian.diagonal().add_(_DAMPING)
    blocks = Blocks.nearest(matrix, form, _clipping(matrix, form, hessian.diagonal()))
    _feed_back(matrix, blocks, hessian)
    return blocks


def _step(matrix: Tensor) -> int:
    return max(_CHUNK // matrix.shape[1], 1)


def _chunks(matrix: Tensor) -> tuple[Tensor, ...]:
    return matrix.split(_step(matrix))


def _range(values: Tensor) -> tuple[Tensor, Tensor]:
    return values.amin(-1, True).clamp_(max=0), values.amax(-1, True).clamp_(min=0)


def _grid(low: Tensor, high: Tensor, bits: int, clipping: Tensor | int) -> tuple[Tensor, Tensor]:
    top = 2**bits - 1
    step = ((high - low) / top).clamp_(min=1e-30)
    return step * (1 - _SHRINKAGE * clipping), (-low / step).round_()


def _clipping(matrix: Tensor, form: Format, importance: Tensor) -> Tensor:
    """For each block, the clipping with the least squared error, each column weighted."""
    bits, size = form
    weights, found = in_blocks(importance, size), []
    for rows in _chunks(matrix):
        values, errors = in_blocks(rows, size).contiguous(), []
        ends = _range(values)
        for clipping in range(_CLIPPINGS):
            scales, zeros = _grid(*ends, bits, clipping)
            steps = (values / scales).round_().clamp_(-zeros, 2**bits - 1 - zeros)
            errors.append(steps.mul_(scales).sub_(values).square_().mul_(weights).sum(-1, True))
        found.append(torch.cat(errors, -1).argmin(-1, True).byte())
    return torch.cat(found)


def _feed_back(matrix: Tensor, blocks: Blocks, hessian: Tensor) -> None:
    """Choose the codes again, column by column, so that each makes up for the errors before it.

    This is GPTQ, with the busiest inputs first. With H = U D U' and U unit upper triangular,
    column k aims at W[:, k] + (W - Q)[:, :k] @ U[:k, k], which needs no inverse of H.
    """
    rising = hessian.diagonal().argsort(stable=True)
    factor, failed = torch.linalg.cholesky_ex(hessian[rising][:, rising])
    if failed:  # the nearest codes stand
        return
    order, shares = rising.flip(0), (factor / factor.diagonal()).flip(0, 1).T.contiguous()
    scales, zeros = (
        x[..., 0].T.float().contiguous().numpy() for x in (blocks.scales, blocks.zeros)
    )
    errors = matrix.T[order].contiguous()  # a row holds its column's weights until it is rounded
    codes = torch.empty(errors.shape, dtype=torch.uint8)
    homes, top = (order // blocks.codes.shape[2]).tolist(), 2**blocks.bits - 1
    for start in range(0, len(errors), _PANEL):
        panel = slice(start, start + _PANEL)
        aims = torch.addmm(errors[panel], shares[panel, :start], errors[:start]).numpy()
        near, own, chosen = (
            shares[panel, panel].numpy(),
            errors[panel].numpy(),
            codes[panel].numpy(),
        )
        for k, home in enumerate(homes[panel]):  # NumPy has less overhead for each call
            aim = aims[k] + near[k, :k] @ own[:k]
            chosen[k] = code = ((aim / scales[home]).round() + zeros[home]).clip(0, top)
            own[k] -= (code - zeros[home]) * scales[home]
    blocks.codes.flatten(1)[:, : blocks.width] = codes[order.argsort()].T


def round_activations(x: Tensor, size: int) -> Tensor:
    """Round each block of the last axis to int8, as the runtimes' kernels do as they multiply."""
    values = in_blocks(x, size)
    scales = (values.abs().amax(-1, True) / 127).clamp_(min=1e-37)
    return (values / scales).round_().mul_(scales).flatten(-2)[..., : x.shape[-1]]
