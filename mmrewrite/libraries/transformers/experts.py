"""Mixtures of experts, which give each expert the tokens that were routed to it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmrewrite import OPERATOR_REWRITERS
from mmrewrite.plugins import replaces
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


@OPERATOR_REWRITERS.register_decomposition(
    "transformers::grouped_mm_fallback aten::_grouped_mm",
    ir="program",
    fallback=True,
    when=lambda call: call.input.ndim == 2 and call.args[1].ndim == 3,
)
def every_expert_on_all_rows(call: Any, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """The same without sizes that depend on data."""
    call.note("Every expert runs on every routed token, so the work grows with their number.")
    rows = torch.arange(x.shape[0], device=x.device)[:, None]
    result = x.new_zeros(x.shape[0], weights.shape[2])
    for expert in reversed(range(weights.shape[0])):
        result = torch.where(rows < ends[expert], x @ weights[expert], result)
    return result


@replaces(
    "transformers.models.switch_transformers.modeling_switch_transformers"
    ".SwitchTransformersExperts.forward",
    uses="expert_ nonzero index_add_",
)
def switch_to_every_expert(
    origin: object,
    self: torch.nn.ModuleDict,
    hidden_states: Tensor,
    selected_experts: Tensor,
    routing_weights: Tensor,
) -> Tensor:
    """The original looks each busy expert up by its name. Here an idle one runs, on no tokens."""
    result = torch.zeros_like(hidden_states)
    for number in range(selected_experts.shape[2]):
        token, slot = torch.where(selected_experts[:, :, number])
        output = self[f"expert_{number}"](hidden_states[token]) * routing_weights[token, slot, None]
        result = result.index_add(0, token, output.to(result.dtype))
    return result
