"""(x + a) * s + b  ->  Max(x + a, x + a) * s + b

OpenVINO merges such constants into `x * s + (a * s + b)` when it loads a file. The sum rounds a
small `b` away, so that `log(1 - p + 1e-8)` is infinite at p = 1. It merges nothing across a `Max`.
"""

from __future__ import annotations

import itertools

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import constant, find_nodes, insert, made_by, operands, scalar


@GRAPH_REWRITERS.register_pass("onnx", "openvino", order=800)
def keep_order_of_sums(rewriter: GraphRewriter, model: ir.Model) -> int:
    count = 0
    for node in find_nodes(model, "Add", "Sub"):
        if not _is_float(node.outputs[0]):
            continue
        for term, number in itertools.permutations(operands(node)):
            if scalar(number) is None:
                continue
            user, term = _before_scaling(node, term)
            if (first := made_by(term, "Add", "Sub")) and any(map(_is_fixed, operands(first))):
                copy = insert(user, "Max", term, term)
                copy.type, copy.shape = term.type, term.shape
                user.replace_input_with(user.inputs.index(term), copy)
                count += 1
    return count


def _before_scaling(user: ir.Node, value: ir.Value) -> tuple[ir.Node, ir.Value]:
    """Go back through products with constants. Returns the earliest and the value that it takes."""
    node = made_by(value, "Mul", "Div", "Neg", "Cast")
    variables = [item for item in operands(node) if not _is_fixed(item)] if node else []
    is_linear = len(variables) == 1 and _is_float(variables[0])
    return _before_scaling(node, variables[0]) if node and is_linear else (user, value)


def _is_fixed(value: ir.Value) -> bool:
    return value.is_initializer() or constant(value) is not None


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and bool(value.dtype.is_floating_point())
