"""Longformer's attention at any length, with or without global tokens.

transformers asks in Python whether any token is global, pads only if it must, and slides its
window with strides taken from the example. This is the same attention in blocks: each block of w
queries sees its own w keys, the w on either side, and the global ones.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mmrewrite.plugins import replaces

_LONGFORMER = "transformers.models.longformer.modeling_longformer"
_LED = "transformers.models.led.modeling_led"
_USES = "one_sided_attn_window_size _sliding_chunks_query_key_matmul _get_global_attn_indices"


@replaces(f"{_LONGFORMER}.LongformerSelfAttention.forward", uses=_USES)
@replaces(f"{_LED}.LEDEncoderSelfAttention.forward", uses=_USES)
def longformer_attention_in_blocks(
    origin: Any,
    self: Any,
    hidden_states: Tensor,
    attention_mask: Any = None,
    is_index_masked: Any = None,
    is_index_global_attn: Any = None,
    is_global_attn: Any = None,
    output_attentions: bool = False,
) -> Any:
    if output_attentions or self.training:
        return NotImplemented
    x, is_global = hidden_states, is_index_global_attn
    positions = torch.arange(x.shape[1], device=x.device)
    chosen = positions  # other compilers can't take a count that depends on the data
    if torch.onnx.is_in_onnx_export():
        chosen = (is_global.any(0) | (positions == 0)).nonzero()[:, 0]  # never empty
        torch._check(chosen.shape[0] >= 1)
    result = _local_attention(self, x, attention_mask == 0, chosen, is_global[:, chosen])
    result = result.masked_fill(is_index_masked[:, :, None], 0.0)
    overall = _global_attention(self, x, chosen, ~is_index_masked)
    slot = (positions[:, None] >= chosen).sum(1) - 1
    return (torch.where(is_global[:, :, None], overall[:, slot], result),)


def _heads(layer: Any, x: Tensor) -> Tensor:
    return x.unflatten(2, (layer.num_heads, layer.head_dim)).transpose(1, 2)


def _weights(layer: Any, scores: Tensor, visible: Tensor) -> Tensor:
    scores = (scores / math.sqrt(layer.head_dim)).masked_fill(
        ~visible, torch.finfo(scores.dtype).min
    )
    return scores.softmax(-1, dtype=torch.float32).to(scores.dtype)


def _local_attention(
    layer: Any, x: Tensor, is_local: Tensor, chosen: Tensor, is_global: Tensor
) -> Tensor:
    w, length = layer.one_sided_attn_window_size, x.shape[1]
    blocks = (length + w - 1) // w
    padded = F.pad(x, (0, 0, 0, blocks * w - length))
    query, key, value = (_heads(layer, f(padded)) for f in (layer.query, layer.key, layer.value))
    query = query.unflatten(2, (blocks, w))
    span = torch.arange(-w, 2 * w, device=x.device)
    near = torch.arange(blocks, device=x.device)[:, None] * w + span
    exists = (near >= 0) & (near < length)
    near = torch.where(exists, near, 0)
    seen = torch.cat([near, chosen.expand(blocks, -1)], 1)
    in_window = (span - torch.arange(w, device=x.device)[:, None]).abs() <= w
    local = (is_local[:, near] & exists)[:, None, :, None] & in_window
    visible = torch.cat([local, is_global[:, None, None, None].expand(-1, 1, blocks, w, -1)], -1)
    result = _weights(layer, query @ key[:, :, seen].mT, visible) @ value[:, :, seen]
    return result.flatten(2, 3).transpose(1, 2).flatten(2)[:, :length]


def _global_attention(layer: Any, x: Tensor, chosen: Tensor, is_real: Tensor) -> Tensor:
    query = _heads(layer, layer.query_global(x[:, chosen]))
    key, value = _heads(layer, layer.key_global(x)), _heads(layer, layer.value_global(x))
    result = _weights(layer, query @ key.mT, is_real[:, None, None]) @ value
    return result.transpose(1, 2).flatten(2)


@replaces(f"{_LONGFORMER}.LongformerModel._pad_to_window_size", uses="attention_window pad")
def longformer_unpadded(
    origin: Any,
    self: Any,
    input_ids: Any,
    attention_mask: Any,
    token_type_ids: Any,
    position_ids: Any,
    inputs_embeds: Any,
    pad_token_id: int,
) -> Any:
    """The attention above takes any length, and padding changes no other token's result."""
    return 0, input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds


@replaces(f"{_LED}.LEDEncoder._pad_to_window_size", uses="attention_window pad")
def led_unpadded(
    origin: Any,
    self: Any,
    input_ids: Any,
    attention_mask: Any,
    inputs_embeds: Any,
    pad_token_id: int,
) -> Any:
    return 0, input_ids, attention_mask, inputs_embeds
