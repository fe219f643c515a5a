"""Swin's layer at any image size.

transformers stops shifting once a window covers the shorter side, by storing that side as the
window's size. As a branch, that makes every later size a formula with a formula for its divisor.
The layer itself rejects a side shorter than its window, so here only the shift varies.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmrewrite.libraries.shifted_windows import Tiling, from_windows, into_windows, seam_mask
from mmrewrite.plugins import replaces, static


@replaces(
    "transformers.models.swin.modeling_swin.SwinLayer.forward",
    uses="set_shift_and_window_size layernorm_before attention drop_path layernorm_after mlp",
)
def swin_layer_at_any_size(
    origin: Any,
    self: Any,
    hidden_states: Tensor,
    input_dimensions: tuple[Any, Any],
    always_partition: bool = False,
    **kwargs: Any,
) -> Any:
    if static(*input_dimensions) or always_partition or self.training:
        return NotImplemented
    (batch, _, channels), window = hidden_states.shape, self.window_size
    shorter = torch.sym_min(*input_dimensions)
    rows, columns = (Tiling(n, window, self.shift_size, shorter) for n in input_dimensions)
    image = self.layernorm_before(hidden_states).view(batch, *input_dimensions, channels)
    x = into_windows(image, rows, columns).flatten(1, 2)
    mask = seam_mask(rows, columns, x).squeeze(1) if self.shift_size else None
    x, weights = self.attention(x, mask, **kwargs)
    x = hidden_states + from_windows(x, batch, rows, columns).flatten(1, 2)
    return x + self.mlp(self.layernorm_after(x)), weights
