"""Where the rows of a jagged tensor lie in its values, and how to pad them to one length."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from mmrewrite.rules.operators.segments import run_of_each
from mmrewrite.torch_compat.export_program import assume


@dataclass(eq=False)
class Rows:
    """Row b is values[offsets[b] : offsets[b + 1]]. An instance is also the ragged axis's size.

    `max_seqlen` is set where PyTorch would know it, which decides how far it pads.
    """

    offsets: Tensor
    max_seqlen: int | None = None

    @classmethod
    def of_lengths(cls, lengths: Tensor, max_seqlen: int | None = None) -> Rows:
        return cls(torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]), max_seqlen)

    @property
    def lengths(self) -> Tensor:
        return self.offsets[1:] - self.offsets[:-1]

    @functools.cached_property
    def longest(self) -> int:
        if self.max_seqlen is not None:
            return self.max_seqlen
        longest = self.lengths.max().item()
        assume(longest >= 0)
        return longest  # type: ignore[return-value]

    @property
    def width(self) -> int:
        """A length to pad to that holds every row, and that no operator can take for 0 or 1."""
        return torch.sym_max(self.longest, 2)  # type: ignore[return-value]

    def present(self, width: int) -> Tensor:
        """[row, place]: whether that place of the padded form holds a value."""
        return torch.arange(width, device=self.offsets.device) < self.lengths.unsqueeze(1)

    def pad(self, values: Tensor, fill: float, width: int) -> Tensor:
        """[value, ...] -> [row, place, ...]"""
        places = self.offsets[:-1].unsqueeze(1) + torch.arange(width, device=values.device)
        table = torch.cat([values, values.new_full((1, *values.shape[1:]), fill)])
        return table[torch.where(self.present(width), places, values.shape[0])]

    def row_of_each(self, count: int) -> Tensor:
        """The row of each of `count` values."""
        return run_of_each(self.offsets[:-1], count).clamp(min=0)

    def pack(self, padded: Tensor, count: int) -> Tensor:
        """[row, place, ...] -> [value, ...]"""
        row = self.row_of_each(count)
        place = torch.arange(count, device=padded.device) - self.offsets[row]
        return padded[row, place.clamp(0, padded.shape[1] - 1)]
