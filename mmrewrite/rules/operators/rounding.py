"""Sizes that Python computes in floating point and rounds, such as `int(height * 0.7)`.

The exporter does this in float32, which rounds to the other side at some sizes, and it lacks
`round`. `python_floats_in_float64` computes the expression, and this rounds its float64 result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx.builder import Value
from mmrewrite.rewriters.operator_lowering import translate_by
from mmrewrite.rules.operators.common import aten
from mmrewrite.torch_compat.fx_nodes import nodes_of

_ROUNDINGS: dict[Any, Callable[[Value], Value]] = {
    math.floor: Value.floor,
    math.ceil: Value.ceil,
    math.trunc: Value.long,
    round: Value.round,
    aten.scalar_tensor.default: lambda x: x,
}


def _is_float_size(item: Any) -> bool:
    return isinstance(item, Node) and isinstance(item.meta.get("val"), torch.SymFloat)


@GRAPH_REWRITERS.register_pass("decomposed", ir="onnx", order=910)
def round_sizes_in_float64(rewriter: GraphRewriter, program: torch.export.ExportedProgram) -> int:
    found = [
        node
        for node in nodes_of(program.graph_module, _ROUNDINGS)
        if node.args[1:] in ((), (None,)) and _is_float_size(node.args[0])
        if node.kwargs.get("dtype") is torch.float64 or node.target != aten.scalar_tensor.default
    ]
    for node in found:
        translate_by(node, lambda x, *_, f=_ROUNDINGS[node.target]: f(x.double()))
    return len(found)
