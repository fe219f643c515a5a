"""Put QuantizeLinear and DequantizeLinear in the form that runtimes fuse into integer kernels.

The passes load only for a graph that has such a node. They run after the float fusions.
"""

from __future__ import annotations

from typing import Any

from mmrewrite.graph import GRAPH_REWRITERS


def _is_quantized(model: Any) -> bool:
    return any(node.op_type == "QuantizeLinear" for node in model.graph.all_nodes())


@GRAPH_REWRITERS.register_pass("onnx", order=200)
def int8_weights(rewriter: Any, model: Any) -> int:
    """DQ(Q(W)) = DQ(int8 W). The file is a quarter of the size, and kernels pack W when loading."""
    if not _is_quantized(model):
        return 0
    from mmrewrite.onnx.passes.constants import store_weights

    return store_weights(model)


@GRAPH_REWRITERS.register_pass("onnx", order=210)
def quantize_once(rewriter: Any, model: Any) -> int:
    """Q(DQ(q)) = q. An integer kernel is fused only with a single Q after it."""
    if not _is_quantized(model):
        return 0
    from mmrewrite.onnx.passes.sharing import share_quantizers

    return share_quantizers(model)


@GRAPH_REWRITERS.register_pass("onnx", backend="onnxruntime", order=220)
def int8_biases(rewriter: Any, model: Any) -> int:
    """b = DQ(int32 b), to half a step of the accumulator: QGemm and QLinearConv take no other.

    After MatMul, b = b[None, None]. With a vector there, the runtime makes a float Gemm of both.
    """
    if not _is_quantized(model):
        return 0
    from mmrewrite.onnx.passes.constants import raise_bias_ranks, store_biases

    return store_biases(model) + raise_bias_ranks(model)


@GRAPH_REWRITERS.register_pass("onnx", backend="onnxruntime", order=230)
def keep_float_layers(rewriter: Any, model: Any) -> int:
    """x = Sum(x). On loading, the runtime quantizes any layer that it finds between DQ and Q."""
    if not _is_quantized(model):
        return 0
    from mmrewrite.onnx.passes.sharing import shield_float_layers

    return shield_float_layers(model)
