"""Put QuantizeLinear and DequantizeLinear in the form that runtimes fuse into integer kernels.

The passes run only on a graph that has such a node, and after the float fusions.
"""

from __future__ import annotations

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import find_nodes
from mmrewrite.onnx.passes.constants import (
    raise_bias_ranks,
    spell_out_weights,
    store_biases,
    store_weights,
)
from mmrewrite.onnx.passes.sharing import share_quantizers, shield_float_layers


def _is_quantized(model: ir.Model) -> bool:
    return bool(find_nodes(model, "QuantizeLinear"))


@GRAPH_REWRITERS.register_pass("onnx", order=200)
def int8_weights(rewriter: GraphRewriter, model: ir.Model) -> int:
    """DQ(Q(W)) = DQ(int8 W). The file is a quarter of the size, and kernels pack W when loading."""
    return store_weights(model) if _is_quantized(model) else 0


@GRAPH_REWRITERS.register_pass("onnx", order=210)
def quantize_once(rewriter: GraphRewriter, model: ir.Model) -> int:
    """Q(DQ(q)) = q. An integer kernel is fused only with a single Q after it."""
    return share_quantizers(model) if _is_quantized(model) else 0


@GRAPH_REWRITERS.register_pass("onnx", backend="onnxruntime", order=215)
def float_kernels(rewriter: GraphRewriter, model: ir.Model) -> int:
    """DQ(W) = (Cast(W) - zero) * scale, for a model that torch has quantized.

    The runtime's integer kernels round the bias, which torch's don't, and saturate on some
    processors. It works this form out once, on loading.
    """
    return spell_out_weights(model) if getattr(rewriter, "float_kernels", False) else 0


@GRAPH_REWRITERS.register_pass("onnx", backend="onnxruntime", order=220)
def int8_biases(rewriter: GraphRewriter, model: ir.Model) -> int:
    """b = DQ(int32 b), to half a step of the accumulator: QGemm and QLinearConv take no other.

    After MatMul, b = b[None, None]. With a vector there, the runtime makes a float Gemm of both.
    """
    return store_biases(model) + raise_bias_ranks(model) if _is_quantized(model) else 0


@GRAPH_REWRITERS.register_pass("onnx", backend="onnxruntime", order=230)
def keep_float_layers(rewriter: GraphRewriter, model: ir.Model) -> int:
    """x = Sum(x). On loading, the runtime quantizes any layer that it finds between DQ and Q."""
    return shield_float_layers(model) if _is_quantized(model) else 0
