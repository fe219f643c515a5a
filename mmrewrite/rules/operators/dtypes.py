"""Cast around each node for whose dtype ONNX Runtime has no kernel."""

from __future__ import annotations

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.releases import Limits


@GRAPH_REWRITERS.register_pass("onnx", backend="onnxruntime", order=900)
def cast_around_missing_kernels(rewriter: GraphRewriter, model: ir.Model) -> int:
    from mmrewrite.onnx.runtime_kernels import cast_around

    casts = cast_around(model, Limits.in_config(rewriter.cfg).oldest)
    for op_type, wanted, used, exact in dict.fromkeys(casts):
        loss = "which loses nothing" if exact else "which has less precision or range"
        rewriter.note(f"ONNX Runtime has no {op_type} for {wanted}. It runs in {used}, {loss}.")
    return len(casts)
