"""0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))  ->  Gelu(x, approximate="tanh")

GPT-2, T5 and others write this out. ONNX Runtime fuses the form with erf when it loads a file, and
misses this one, which it then runs as eight passes over the largest tensor of a block.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import (
    insert,
    is_float32,
    is_op,
    made_by,
    scalar,
    sizes_of,
    substitute,
    tidy,
)
from mmrewrite.rules.graph import Optimizing

# The argument of tanh as a polynomial in x, from the highest power down.
_CUBIC = math.sqrt(2 / math.pi) * np.array([0.044715, 0, 1, 0])
_MAX_DEPTH = 6


@GRAPH_REWRITERS.register_pass("onnx", "onnxruntime", order=100, extra_checkers=Optimizing())
def fuse_tanh_gelu(rewriter: GraphRewriter, model: ir.Model) -> int:
    if model.opset_imports.get("", 0) < 20:  # which brought Gelu
        return 0
    count = 0
    for tanh in [node for node in model.graph if is_op(node, "Tanh")]:
        x, result = _around(tanh.outputs[0])
        if x is None or not is_float32(x) or sizes_of(x) is None or sizes_of(x) != sizes_of(result):
            continue
        terms = _polynomial(tanh.inputs[0], x, _MAX_DEPTH)
        if terms is not None and len(terms) == 4 and np.allclose(terms, _CUBIC, rtol=1e-6, atol=0):
            substitute(result, insert(result.producer(), "Gelu", x, approximate="tanh"))
            count += 1
    if count:
        tidy(model)
    return count


def _around(tanh: ir.Value) -> tuple[Any, Any]:
    """Find `x` and the result of `0.5 * x * (1 + tanh)`, however its factors are grouped."""
    result, others = _next_step(tanh, "Add")
    if [scalar(item) for item in others] != [1]:
        return None, None
    factors: list[Any] = []
    while result is not None and len(factors) < 2:
        result, others = _next_step(result, "Mul")
        half = made_by(others[0], "Mul") if others and not factors else None
        factors += half.inputs if half and 0.5 in map(scalar, half.inputs) else others
    variables = [item for item in factors if scalar(item) != 0.5]
    return (variables[0], result) if len(factors) == 2 and len(variables) == 1 else (None, None)


def _next_step(value: ir.Value, op_type: str) -> tuple[Any, list[Any]]:
    """Return the result and the other operand of the only use of `value`, if of that type."""
    uses = list(value.uses())
    if len(uses) != 1 or not is_op(uses[0].node, op_type):
        return None, []
    node, index = uses[0]
    return node.outputs[0], [node.inputs[1 - index]]


def _polynomial(value: ir.Value | None, x: ir.Value, depth: int) -> Any:
    if value is x:
        return np.array([1.0, 0.0])
    if (number := scalar(value)) is not None:
        return np.array([number])
    node = made_by(value, "Add", "Mul", "Pow") if depth else None
    parts = [_polynomial(item, x, depth - 1) for item in node.inputs] if node else []
    if node is None or any(part is None for part in parts):
        return None
    if node.op_type == "Pow":
        is_cube = parts[1].tolist() == [3]
        return np.polymul(parts[0], np.polymul(parts[0], parts[0])) if is_cube else None
    return (np.polyadd if node.op_type == "Add" else np.polymul)(*parts)
