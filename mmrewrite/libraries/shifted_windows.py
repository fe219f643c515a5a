"""Swin's shifted windows as arithmetic on sizes, for the rules of each library that has them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mmrewrite.plugins import static


def into_windows(image: Tensor, rows: Tiling, columns: Tiling) -> Tensor:
    """Pad, roll and cut channels-last images into (windows, rows, columns, channels)."""
    batch, height, width, channels = image.shape
    x = F.pad(image, (0, 0, 0, columns.padded - width, 0, rows.padded - height))
    x = columns.rolled(rows.rolled(x, 1), 2)
    x = x.reshape(batch * rows.count, rows.window, columns.count, columns.window, channels)
    return _swapped(x).view(-1, rows.window, columns.window, channels)


def from_windows(x: Tensor, batch: Any, rows: Tiling, columns: Tiling) -> Tensor:
    channels = x.shape[-1]
    x = x.reshape(batch * rows.count, columns.count, rows.window, columns.window, channels)
    x = _swapped(x).view(batch, rows.padded, columns.padded, channels)
    return columns.restored(rows.restored(x, 1), 2)


def _swapped(x: Tensor) -> Tensor:
    """Always copy: asking whether a view would do fixes the example's number of windows."""
    return x.transpose(1, 2).clone(memory_format=torch.contiguous_format)


class Tiling:
    """The windows along one axis. They are shifted only if `span` needs more than one of them."""

    def __init__(self, size: Any, window: int, shift: int, span: Any):
        self.size, self.window = size, window
        self.count = (size + window - 1) // window
        self.padded = self.count * window
        self.shift = shift and shift * torch.sym_min((span + window - 1) // window - 1, 1)

    def rolled(self, x: Tensor, dim: int) -> Tensor:
        if static(self.shift) and not self.shift:
            return x
        return self._take(x, dim, self.padded, self.shift)

    def restored(self, x: Tensor, dim: int) -> Tensor:
        """Roll back, and drop the padding."""
        return self._take(x, dim, self.size, self.padded - self.shift)

    def _take(self, x: Tensor, dim: int, count: Any, first: Any) -> Tensor:
        return x.index_select(dim, (torch.arange(count, device=x.device) + first) % self.padded)

    def wrapped(self, like: Tensor) -> Tensor:
        """For each window and each place in it, 1 if that was rolled in from the far edge."""
        places = torch.arange(self.padded, device=like.device).view(self.count, self.window)
        return (places >= self.padded - self.shift).long()


def seam_mask(rows: Tiling, columns: Tiling, like: Tensor) -> Tensor:
    """Keep apart the pixels of a window that were not neighbours before the roll."""
    region = 2 * rows.wrapped(like)[:, None, :, None] + columns.wrapped(like)[None, :, None, :]
    region = region.reshape(-1, 1, rows.window * columns.window)
    return (region.unsqueeze(2) != region.unsqueeze(3)).to(like.dtype) * -100.0
