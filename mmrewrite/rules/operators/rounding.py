"""Sizes that Python computes in floating point and rounds, such as `int(height * 0.7)`.

The exporter does this in float32, which rounds to the other side at some sizes, and it lacks
`round`. Here the whole expression is one translation, in float64 as in Python.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from mmrewrite.graph.registry import GRAPH_REWRITERS
from mmrewrite.onnx.builder import Value, maximum, minimum
from mmrewrite.rewriters.operator_lowering import translate_by
from mmrewrite.rules.operators.common import aten

_ROUNDINGS: dict[Any, Callable[[Value], Value]] = {
    math.floor: Value.floor,
    math.ceil: Value.ceil,
    math.trunc: Value.long,
    round: Value.round,
    aten.scalar_tensor.default: lambda x: x,
}
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)
_IN_ONNX: dict[Any, Callable[..., Any]] = {
    **{function: function for function in (*_ARITHMETIC, operator.neg)},
    torch.sym_float: lambda x: x,
    torch.sym_max: maximum,
    torch.sym_min: minimum,
}
_ITEMS = (aten._local_scalar_dense.default, aten.item.default)


def _is_float_size(item: Any) -> bool:
    return isinstance(item, Node) and isinstance(item.meta.get("val"), torch.SymFloat)


def _expression(item: Any, leaves: list[Node]) -> Callable[[Any, bool], Any]:
    """Return `item` as a function of the leaves' values, which are ONNX's or Python's."""
    if not isinstance(item, Node):
        return lambda values, onnx: item
    if not _is_float_size(item) or item.target not in _IN_ONNX:
        index = len(leaves)
        leaves.append(item)
        if _is_float_size(item) and item.target in _ITEMS:  # whose own translation is in float32
            leaves.append(item.all_input_nodes[0])
            return lambda values, onnx: (
                values[index + 1].reshape().double() if onnx else values[index]
            )
        return lambda values, onnx: values[index].double() if onnx else values[index]
    function, parts = item.target, [_expression(argument, leaves) for argument in item.args]
    return lambda values, onnx: (_IN_ONNX[function] if onnx else function)(
        *(part(values, onnx) for part in parts)
    )


def _merge(node: Node) -> None:
    leaves: list[Node] = []
    rounding, expression = node.target, _expression(node.args[0], leaves)
    options = dict(node.kwargs)

    def rounded_size(*values: Any) -> Any:
        return rounding(expression(values, False), **options)

    node.target, node.args, node.kwargs = rounded_size, tuple(leaves), {}
    translate_by(node, lambda *values: _ROUNDINGS[rounding](expression(values, True)))


@GRAPH_REWRITERS.register_pass("decomposed", ir="onnx", order=910)
def round_sizes_in_float64(rewriter: Any, program: Any) -> int:
    found = [
        node
        for module in program.graph_module.modules()
        for node in module.graph.nodes
        if node.op == "call_function" and node.target in _ROUNDINGS
        if node.args[1:] in ((), (None,)) and _is_float_size(node.args[0])
        if node.kwargs.get("dtype") is torch.float64 or node.target != aten.scalar_tensor.default
    ]
    for node in found:
        _merge(node)
    return len(found)
