"""The fused operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` infer with.

A capture of Python never takes that path. Scripted and traced layers hold it.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import INF, decomposition

_BY_KEY = 1  # the type of a mask that has one row for each sequence


def _attend(
    inputs: tuple[Tensor, Tensor, Tensor],
    heads: int,
    projections: tuple[Tensor, Tensor, Tensor, Tensor],
    mask: Tensor | None,
    mask_type: int | None,
) -> tuple[Tensor, Tensor]:
    """Return the result and each head's weights. Any value but 0 in `mask` hides a key."""
    weight, bias, *output = projections
    parts = map(F.linear, inputs, weight.chunk(3), bias.chunk(3))
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is not None:
        mask = mask[:, None, None] if mask_type == _BY_KEY and mask.ndim == 2 else mask
        scores = scores.masked_fill(mask.bool(), -INF)
    weights = scores.softmax(-1)
    return F.linear((weights @ v).transpose(1, 2).flatten(2), *output), weights


@decomposition("_native_multi_head_attention", shapes=True)
def fused_attention(call: OperatorCall, *_: object, **__: object) -> tuple[Tensor, Tensor]:
    projections = call.qkv_weight, call.qkv_bias, call.proj_weight, call.proj_bias
    inputs = call.query, call.key, call.value
    y, weights = _attend(inputs, call.num_head, projections, call.mask, call.mask_type)
    if not call.need_weights:
        return y, y.new_empty(0)
    return y, weights.mean(1) if call.average_attn_weights else weights


@decomposition("_transformer_encoder_layer_fwd", shapes=True)
def fused_encoder_layer(call: OperatorCall, x: Tensor, *_: object, **__: object) -> Tensor:
    def attention(x: Tensor) -> Tensor:
        projections = call.qkv_weight, call.qkv_bias, call.proj_weight, call.proj_bias
        return _attend((x, x, x), call.num_heads, projections, call.mask, call.mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        x = F.linear(x, call.ffn_weight_1, call.ffn_bias_1)
        x = F.gelu(x) if call.use_gelu else torch.relu(x)
        return F.linear(x, call.ffn_weight_2, call.ffn_bias_2)

    norms = (call.norm_weight_1, call.norm_bias_1), (call.norm_weight_2, call.norm_bias_2)
    for block, norm in zip((attention, feed_forward), norms, strict=True):
        if call.norm_first:
            x = x + block(F.layer_norm(x, [call.embed_dim], *norm, call.eps))
        else:
            x = F.layer_norm(x + block(x), [call.embed_dim], *norm, call.eps)
    return x
