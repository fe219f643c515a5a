"""Mixtures of experts, which sort the tokens by expert and then multiply group by group."""

from __future__ import annotations

from typing import Any

from mmrewrite import OPERATOR_REWRITERS
from mmrewrite.rewriters.onnx_builder import Builder, Value, cat


@OPERATOR_REWRITERS.register_translation("transformers::grouped_mm_fallback", ir="onnx")
def rows_by_expert(g: Builder, x: Value, weights: Value, ends: Value) -> Value:
    """out[ends[e-1]:ends[e]] = x[ends[e-1]:ends[e]] @ weights[e], and any later row is 0.

    An idle expert multiplies no rows, so the work follows the tokens and not the experts.
    """
    ends, parts = ends.long(), []
    start: Any = 0
    for expert in range(g.call.weight.shape[0]):
        end = ends.take(0, expert)
        parts.append(g.op("MatMul", x.slice(0, start, end), weights.take(0, expert)))
        start = end
    return cat(parts).pad(0, 0, x.size(0) - start)
