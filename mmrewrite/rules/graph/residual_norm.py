"""LayerNormalization(Add(x, y))  ->  LayerNormalization(Sum(x, y))

ONNX Runtime fuses the first into SkipLayerNormalization when it loads a file, and on the CPU that
kernel takes several times as long as the two that it replaces. It leaves `Sum` alone.
"""

from __future__ import annotations

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import is_float32, is_op, made_by, operands, sizes_of
from mmrewrite.rules.graph import Optimizing


@GRAPH_REWRITERS.register_pass("onnx", "onnxruntime", order=300, extra_checkers=Optimizing())
def keep_fast_layer_norm(rewriter: GraphRewriter, model: ir.Model) -> int:
    count = 0
    for node in model.graph:
        add = made_by(node.inputs[0], "Add") if is_op(node, "LayerNormalization") else None
        if add and all(is_float32(x) and len(sizes_of(x) or ()) == 3 for x in operands(add)):
            add.op_type = "Sum"
            count += 1
    return count
