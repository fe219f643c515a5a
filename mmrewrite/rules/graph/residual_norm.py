"""LayerNormalization(Add(x, y))  ->  LayerNormalization(Sum(x, y))

ONNX Runtime fuses the first into SkipLayerNormalization when it loads a file, and on the CPU that
kernel takes several times as long as the two that it replaces. It leaves `Sum` alone.
"""

from __future__ import annotations

from typing import Any

from mmrewrite.graph.registry import GRAPH_REWRITERS
from mmrewrite.onnx.graphs import Optimizing, is_float32, made_by, sizes_of


@GRAPH_REWRITERS.register_pass("onnx", "onnxruntime", order=300, extra_checkers=Optimizing())
def keep_fast_layer_norm(rewriter: Any, model: Any) -> int:
    count = 0
    for node in model.graph:
        is_norm = (node.domain, node.op_type) == ("", "LayerNormalization")
        add = is_norm and made_by(node.inputs[0], "Add")
        if add and all(is_float32(item) and len(sizes_of(item) or ()) == 3 for item in add.inputs):
            add.op_type = "Sum"
            count += 1
    return count
