"""`nn.TransformerEncoder` at inference, which drops padded positions and returns zeros for them."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from mmrewrite.rules.operators.common import capture
from mmrewrite.torch_compat.fake_kernels import is_traced


@capture("torch.nn.TransformerEncoder.forward")
def zero_padded_positions(
    origin: Any,
    self: nn.TransformerEncoder,
    src: torch.Tensor,
    mask: torch.Tensor | None = None,
    src_key_padding_mask: torch.Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    """A trace takes the other path, which computes those positions like the rest."""
    if mask is not None or src_key_padding_mask is None or not _drops_padding(self, src):
        return NotImplemented
    padded = src_key_padding_mask != 0
    is_at_the_end = (padded[:, :-1] & ~padded[:, 1:]).sum() == 0  # or PyTorch drops nothing
    dropped = (padded & is_at_the_end).unsqueeze(-1)
    for layer in self.layers:
        src = layer(src, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))
    src = src.masked_fill(dropped, 0)
    return src if self.norm is None else self.norm(src)


def _drops_padding(encoder: nn.TransformerEncoder, src: torch.Tensor) -> bool:
    return (
        is_traced(src)
        and src.ndim == 3
        and getattr(encoder, "use_nested_tensor", False)
        and torch.backends.mha.get_fastpath_enabled()
        and not (encoder.layers[0].training or torch.is_grad_enabled())
        and not torch.is_autocast_enabled()
    )
