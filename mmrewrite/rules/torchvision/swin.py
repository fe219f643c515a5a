"""Swin's shifted windows at any image size.

torchvision stops shifting along an axis once a single window covers it, with an `if` on the size.
Here that is arithmetic, `shift * min(windows - 1, 1)`, and torchvision's own code attends within
each window.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mmrewrite.rules.conditions import replaces
from mmrewrite.rules.operators.common import static


@replaces(
    "torchvision.models.swin_transformer.shifted_window_attention", uses="pad roll masked_fill"
)
def swin_windows_at_any_size(
    origin: Any,
    input: Tensor,
    qkv_weight: Tensor,
    proj_weight: Tensor,
    relative_position_bias: Tensor,
    window_size: list[int],
    num_heads: int,
    shift_size: list[int],
    attention_dropout: float = 0.0,
    dropout: float = 0.0,
    qkv_bias: Tensor | None = None,
    proj_bias: Tensor | None = None,
    logit_scale: Tensor | None = None,
    training: bool = True,
) -> Any:
    batch, height, width, channels = input.shape
    if static(height, width):
        return NotImplemented
    rows, columns = map(_Tiling, (height, width), window_size, shift_size)
    x = F.pad(input, (0, 0, 0, columns.padded - width, 0, rows.padded - height))
    x = columns.rolled(rows.rolled(x, 1), 2)
    x = x.reshape(batch * rows.count, rows.window, columns.count, columns.window, channels)
    x = _swapped(x).view(-1, *window_size, channels)
    bias = relative_position_bias
    if any(shift_size):
        bias = (bias + _mask(rows, columns, x)).repeat(batch, 1, 1, 1)
    others = (attention_dropout, dropout, qkv_bias, proj_bias, logit_scale, training)
    x = origin(x, qkv_weight, proj_weight, bias, window_size, num_heads, [0, 0], *others)
    x = x.reshape(batch * rows.count, columns.count, *window_size, channels)
    x = _swapped(x).view(batch, rows.padded, columns.padded, channels)
    return columns.restored(rows.restored(x, 1), 2)


def _swapped(x: Tensor) -> Tensor:
    """Always copy: asking whether a view would do fixes the example's number of windows."""
    return x.transpose(1, 2).clone(memory_format=torch.contiguous_format)


class _Tiling:
    """The windows along one axis."""

    def __init__(self, size: Any, window: int, shift: int):
        self.size, self.window = size, window
        self.count = (size + window - 1) // window
        self.padded = self.count * window
        self.shift = shift and shift * torch.sym_min(self.count - 1, 1)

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


def _mask(rows: _Tiling, columns: _Tiling, like: Tensor) -> Tensor:
    """Keep apart the pixels of a window that were not neighbours before the roll."""
    region = 2 * rows.wrapped(like)[:, None, :, None] + columns.wrapped(like)[None, :, None, :]
    region = region.reshape(-1, 1, rows.window * columns.window)
    return (region.unsqueeze(2) != region.unsqueeze(3)).to(like.dtype) * -100.0
