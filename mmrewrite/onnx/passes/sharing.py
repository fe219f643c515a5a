"""Quantize each tensor once, so that integers flow from one kernel to the next.

Q(x), Q(x)  ->  one Q(x)
Relu(DQ(q))  ->  DQ(q), and likewise Clip, if the grid lies within their bounds
Q(DQ(q))  ->  q, on the same grid
"""

from __future__ import annotations

import numpy as np

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import bypass, find_nodes, folded, insert, made_by, operands, tidy

_LONGEST_SMOOTHING = 2**16
# Runtimes carry DequantizeLinear across these.
_MOVES = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Identity")


def share_quantizers(model: ir.Model) -> int:
    before = sum(1 for _ in model.graph.all_nodes())
    for node in find_nodes(model, "Relu", "Clip", "QuantizeLinear"):
        source = made_by(node.inputs[0], "DequantizeLinear")
        if source is None or (grid := _grid(source)) is None:
            continue
        if node.op_type == "QuantizeLinear" and _grid(node) == grid:
            bypass(node, operands(source)[0])
        elif node.op_type != "QuantizeLinear" and _lies_within(grid, node):
            bypass(node, source.outputs[0])
    tidy(model)
    ir.DeduplicateInitializersPass(size_limit=_LONGEST_SMOOTHING)(model)
    ir.CommonSubexpressionEliminationPass()(model)
    return max(before - sum(1 for _ in model.graph.all_nodes()), 0)


def _grid(node: ir.Node) -> tuple[float, int, np.dtype] | None:
    """Return the scale, zero point and type, if they are fixed and hold for the whole tensor."""
    scale, zero = map(folded, node.inputs[1:]) if len(node.inputs) == 3 else (None, None)
    if scale is None or zero is None or scale.size != 1 or zero.dtype not in (np.int8, np.uint8):
        return None
    return scale.item(), zero.item(), zero.dtype


def _lies_within(grid: tuple[float, int, np.dtype], node: ir.Node) -> bool:
    scale, zero, dtype = grid
    bounds = [0.0 if node.op_type == "Relu" else -np.inf, np.inf]
    for index, value in enumerate(node.inputs[1:]):
        if value is not None:
            if (given := folded(value)) is None:
                return False
            bounds[index] = given.item()
    slack = scale / 1000  # 255 * (6 / 255) may round to just over 6
    least, most = ((end - zero) * scale for end in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    return not node.attributes and bool(bounds[0] - slack <= least and most <= bounds[1] + slack)


def shield_float_layers(model: ir.Model) -> int:
    """Conv(DQ(x), W) -> Conv(Sum(DQ(x)), W), for a layer whose weight is not quantized."""
    changes = 0
    for node in find_nodes(model, "Conv", "ConvTranspose", "Gemm", "MatMul"):
        x = source = operands(node)[0]
        while move := made_by(source, *_MOVES):
            source = operands(move)[0]
        if made_by(source, "DequantizeLinear") and folded(node.inputs[1]) is not None:
            copy = insert(node, "Sum", x)
            copy.name, copy.type, copy.shape = f"{node.outputs[0].name}.input", x.type, x.shape
            node.replace_input_with(0, copy)
            changes += 1
    return changes
