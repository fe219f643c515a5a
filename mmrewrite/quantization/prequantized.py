"""Recognize a model that `torch.ao` or torchao has quantized."""

from __future__ import annotations

import re

import torch
from torch import nn

from mmrewrite.torch_compat.quantized import operator_name
from mmrewrite.torch_compat.script_graphs import is_scripted, operators_in, scripted_original
from mmrewrite.torch_compat.tracing import members_of

_LAYERS = re.compile(r"torch\.ao\.nn\.(intrinsic\.)?quantized\.(?!.*FloatFunctional)")
_OPERATORS = re.compile(
    r"(aten::)?(quantized(_decomposed)?::|quantize_per_|quantized_|fake_quantize_|fused_moving_avg_obs)"
)


def is_prequantized(model: nn.Module) -> bool:
    """Whether any layer was quantized by `torch.ao` or torchao, also if it was scripted since."""
    return any(map(_is_quantized, model.modules()))


def _is_quantized(module: nn.Module) -> bool:
    if is_scripted(scripted := scripted_original(module)):
        return any(map(_OPERATORS.match, operators_in(scripted)))
    if isinstance(module, torch.fx.GraphModule):
        calls = (node.target for node in module.graph.nodes if node.op == "call_function")
        return any(_OPERATORS.match(operator_name(target)) for target in calls)
    kinds = (f"{kind.__module__}.{kind.__name__}" for kind in type(module).__mro__)
    weights = (type(weight).__module__ for weight in module.parameters(recurse=False))
    return (
        any(map(_LAYERS.match, kinds))
        or any(library.startswith("torchao.") for library in weights)
        or "fake_quant_enabled" in members_of(module)[1]
    )
