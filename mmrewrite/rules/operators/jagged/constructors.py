"""The functions of `torch.nested` that make a nested tensor."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from mmrewrite.rules.operators.common import capture, known
from mmrewrite.rules.operators.jagged.rows import Rows
from mmrewrite.rules.operators.jagged.tensor import Jagged, refusal


def _without_holes(values: Tensor, starts: Tensor, lengths: Tensor, ragged: int) -> Jagged:
    rows = Rows.of_lengths(lengths)
    shifts = (starts - rows.offsets[:-1]).repeat_interleave(lengths)
    index = shifts + torch.arange(shifts.shape[0], device=values.device)
    return Jagged(values.index_select(ragged - 1, index), rows, ragged, had_holes=True)


@capture("torch.nested.nested_tensor_from_jagged")
def jagged_from_values(
    origin: object,
    values: Tensor,
    offsets: Tensor | None = None,
    lengths: Tensor | None = None,
    jagged_dim: int | None = None,
    min_seqlen: int | None = None,
    max_seqlen: int | None = None,
) -> Jagged:
    if lengths is None:
        return (
            NotImplemented
            if offsets is None
            else Jagged(values, Rows(offsets, max_seqlen), jagged_dim or 1)
        )
    if offsets is None:
        return Jagged(values, Rows.of_lengths(lengths, max_seqlen), jagged_dim or 1)
    return _without_holes(values, offsets[:-1], lengths, jagged_dim or 1)


@capture("torch.nested.nested_tensor torch.nested.as_nested_tensor")
def jagged_from_list(
    origin: object,
    parts: Tensor | Sequence[Tensor],
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    layout: torch.layout | None = None,
    **_: object,
) -> Jagged:
    """The ragged axis is the one along which the parts may differ, or else their first."""
    if isinstance(parts, Jagged):
        return parts.to(device, dtype)
    if isinstance(parts, Tensor):
        values, axis, longest = parts.flatten(0, 1), 0, parts.shape[1]
        lengths = torch.full(parts.shape[:1], longest, dtype=torch.int64)
    else:
        parts = [torch.as_tensor(part) for part in parts]
        sizes = list(zip(*(part.shape for part in parts), strict=True))
        uneven = [d for d, each in enumerate(sizes) if not all(known(n == each[0]) for n in each)]
        if len(uneven) > 1:
            raise refusal("More than one axis whose size may differ between the parts")
        axis = max(uneven, default=0)
        values, longest = torch.cat(parts, axis), functools.reduce(torch.sym_max, sizes[axis])
        lengths = torch.stack([torch.full((), n, dtype=torch.int64) for n in sizes[axis]])
    values = values.to(device, dtype)
    rows = Rows.of_lengths(lengths.to(values.device), longest)
    return Jagged(values, rows, axis + 1, layout=layout or torch.strided)


@capture("torch.nested.narrow")
def jagged_from_padded(
    origin: object,
    tensor: Tensor,
    dim: int,
    start: int | Tensor,
    length: int | Tensor,
    layout: torch.layout = torch.strided,
) -> Jagged:
    if layout is not torch.jagged or dim != 1:
        return NotImplemented
    row = torch.arange(tensor.shape[0], device=tensor.device)
    return _without_holes(tensor.flatten(0, 1), row * tensor.shape[1] + start, row * 0 + length, 1)


@capture("torch.nested.masked_select")
def jagged_from_mask(origin: object, tensor: Tensor, mask: Tensor) -> Jagged:
    lengths = mask.expand(tensor.shape).sum(-1).flatten()
    return Jagged(tensor.masked_select(mask), Rows.of_lengths(lengths))
