"""Python's floats are doubles, where the exporter computes them in float32."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx.builder import Value, constant, where
from mmrewrite.rewriters.operator_lowering import translate_by
from mmrewrite.rules.operators.arithmetic import floor_divmod
from mmrewrite.rules.operators.common import aten
from mmrewrite.torch_compat.fx_nodes import nodes_of

_OPERATORS = "add sub mul truediv pow neg eq ne lt le gt ge"
_FUNCTIONS: dict[Any, Callable[..., Value]] = {
    **{function: function for function in operator.attrgetter(*_OPERATORS.split())(operator)},
    **dict.fromkeys((torch.sym_float, operator.pos), lambda x: x),
    **dict.fromkeys((aten._local_scalar_dense.default, aten.item.default), Value.reshape),
    operator.abs: Value.abs,
    operator.mod: lambda a, b: floor_divmod(a, b)[1],
    operator.floordiv: lambda a, b: floor_divmod(a, b)[0],
    torch.sym_max: lambda a, b: where(b > a, b, a),  # Python's: NaN stays only if it comes first
    torch.sym_min: lambda a, b: where(b < a, b, a),
    torch.sym_sqrt: Value.sqrt,
}


@GRAPH_REWRITERS.register_pass("decomposed", ir="onnx", order=920)
def python_floats_in_float64(rewriter: GraphRewriter, program: torch.export.ExportedProgram) -> int:
    """Compute and compare numbers such as `t.item() + 0.5` as Python does."""
    nodes = nodes_of(program.graph_module, _FUNCTIONS)
    found = [node for node in nodes if any(map(_is_float, (node, *node.args)))]
    for node in found:
        translate_by(node, functools.partial(_in_float64, _FUNCTIONS[node.target]))
    return len(found)


def _is_float(item: Any) -> bool:
    value = item.meta.get("val") if isinstance(item, Node) else item
    return isinstance(value, (float, torch.SymFloat))


def _in_float64(function: Callable[..., Value], *operands: Any) -> Value:
    from mmrewrite.onnx.python_floats import mark_rounding

    result = function(*(constant(operand, torch.float64) for operand in operands))
    if result.dtype is torch.float64:
        result = result.to(torch.float32)
        mark_rounding(result.onnx)
    return result
