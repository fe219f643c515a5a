"""Swin's shifted windows at any image size.

torchvision stops shifting along an axis once a single window covers it, with an `if` on the size.
Here that is arithmetic, `shift * min(windows - 1, 1)`, and torchvision's own code attends within
each window.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mmrewrite.libraries.shifted_windows import Tiling, from_windows, into_windows, seam_mask
from mmrewrite.plugins import replaces, static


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
    batch, height, width, _ = input.shape
    if static(height, width):
        return NotImplemented
    rows, columns = map(Tiling, (height, width), window_size, shift_size, (height, width))
    x, bias = into_windows(input, rows, columns), relative_position_bias
    if any(shift_size):
        bias = (bias + seam_mask(rows, columns, x)).repeat(batch, 1, 1, 1)
    others = (attention_dropout, dropout, qkv_bias, proj_bias, logit_scale, training)
    x = origin(x, qkv_weight, proj_weight, bias, window_size, num_heads, [0, 0], *others)
    return from_windows(x, batch, rows, columns)
