"""Give attention a mask that float16 can hold."""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite.onnx.builder import Builder, Value, arange, constant, where
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import INF, translation


def _is_masked_by_flags(call: OperatorCall) -> bool:
    mask, is_4d = call.attn_mask, all(x.ndim == 4 for x in (call.query, call.key, call.value))
    return is_4d and (call.is_causal if mask is None else mask.dtype is torch.bool)


@translation("scaled_dot_product_attention", backend="tensorrt", when=_is_masked_by_flags)
def mask_with_infinity(
    g: Builder, q: Value, k: Value, v: Value, mask: Value | None, *_: Any, **options: Any
) -> Any:
    """Stock masks with the lowest float32. A query that may attend to nothing gives zeros."""

    def attend(visible: Value) -> Any:
        bias = where(visible, 0, constant(-INF, q.dtype))
        return g.stock(q, k, v, bias, g.call.dropout_p, False, **options)

    if mask is None:
        return attend(arange(q.size(2)).unsqueeze(1) >= arange(k.size(2)))
    attends = mask.any(-1, keepdim=True)
    return attend(mask | ~attends) * attends.to(q.dtype)
