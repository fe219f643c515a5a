"""Python's floats are doubles, where the exporter computes them in float32."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from mmrewrite.graph import GRAPH_REWRITERS
from mmrewrite.onnx.builder import Value, constant, maximum, minimum, where
from mmrewrite.onnx.builder.value import broadcast
from mmrewrite.rewriters.operator_lowering import translate_by
from mmrewrite.rules.operators.common import aten


def _remainder(a: Value, b: Value) -> Value:
    rest = broadcast("Mod", a, b, fmod=1)
    return where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


_OPERATORS = "add sub mul truediv pow neg eq ne lt le gt ge"
_FUNCTIONS: dict[Any, Callable[..., Value]] = {
    **{function: function for function in operator.attrgetter(*_OPERATORS.split())(operator)},
    **dict.fromkeys((torch.sym_float, operator.pos), lambda x: x),
    **dict.fromkeys((aten._local_scalar_dense.default, aten.item.default), Value.reshape),
    operator.abs: Value.abs,
    operator.mod: _remainder,
    operator.floordiv: lambda a, b: ((a - _remainder(a, b)) / b).round(),
    torch.sym_max: maximum,
    torch.sym_min: minimum,
    torch.sym_sqrt: Value.sqrt,
}


@GRAPH_REWRITERS.register_pass("decomposed", ir="onnx", order=920)
def python_floats_in_float64(rewriter: Any, program: Any) -> int:
    """Compute and compare numbers such as `t.item() + 0.5` as Python does."""
    found = [
        node
        for module in program.graph_module.modules()
        for node in module.graph.nodes
        if node.op == "call_function" and node.target in _FUNCTIONS
        if any(map(_is_float, (node, *node.args)))
    ]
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
