"""Patch embeddings and Swin's windows at any image size. Each package has its own copy of them.

They pad under an `if` on the size, and count in floats. As branches, those make each later size a
formula that torch can't simplify.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mmrewrite.libraries.shifted_windows import Tiling, from_windows, into_windows, seam_mask
from mmrewrite.plugins import replaces, static

_PADDINGS = (
    "mmcv.cnn.bricks.transformer",
    "mmdet.models.layers.transformer.utils",
    "mmpose.models.utils.transformer",
    "mmseg.models.utils.embed",
)
_ATTENTIONS = (
    "mmdet.models.backbones.swin",
    "mmpose.models.backbones.swin",
    "mmpretrain.models.utils.attention",
    "mmseg.models.backbones.swin",
)


def _replaces_each(modules: tuple[str, ...], method: str, uses: str) -> Callable[[Any], Any]:
    def declare(rule: Any) -> Any:
        for module in modules:
            replaces(f"{module}.{method}", uses=uses)(rule)
        return rule

    return declare


@_replaces_each(_PADDINGS, "AdaptivePadding.forward", "get_pad_shape corner same pad")
def padding_to_whole_patches(origin: Any, self: Any, x: Tensor) -> Any:
    """pad = (ceil(size / stride) - 1) * stride + reach - size, which is never negative here."""
    reaches = [(k - 1) * d + 1 for k, d in zip(self.kernel_size, self.dilation, strict=True)]
    axes = list(zip(x.shape[-2:], self.stride, reaches, strict=True))
    if static(*x.shape[-2:]) or any(reach < stride for _, stride, reach in axes):
        return NotImplemented
    pads = []
    for size, stride, reach in reversed(axes):
        pad = ((size + stride - 1) // stride - 1) * stride + reach - size
        before = pad // 2 if self.padding == "same" else 0
        pads += [before, pad - before]
    return F.pad(x, pads)


@_replaces_each(_ATTENTIONS, "ShiftWindowMSA.forward", "pad roll w_msa window_reverse drop")
def shifted_windows_at_any_size(origin: Any, self: Any, query: Tensor, hw_shape: Any) -> Any:
    """Only mmpretrain stops shifting where one window covers the shorter side."""
    if static(*hw_shape):
        return NotImplemented
    (batch, _, channels), window, shift = query.shape, self.window_size, self.shift_size
    always = getattr(self, "pad_small_map", True)
    span = 2 * window if always else torch.sym_min(*hw_shape)
    rows, columns = (Tiling(size, window, shift, span) for size in hw_shape)
    x = into_windows(query.view(batch, *hw_shape, channels), rows, columns).flatten(1, 2)
    x = self.w_msa(x, mask=seam_mask(rows, columns, x).squeeze(1) if shift else None)
    return self.drop(from_windows(x, batch, rows, columns).flatten(1, 2))
