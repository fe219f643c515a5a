"""Attention, however it is written  ->  GroupQueryAttention or MultiHeadAttention

ONNX Runtime doesn't find attention in what torch exports. The first kernel serves a decoder, whose
tokens see no later ones, and the second any other attention.
"""

from __future__ import annotations

from collections import Counter

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import find_nodes, tidy
from mmrewrite.rules.graph import CONTRIB, NonStandardAllowed, Optimizing
from mmrewrite.rules.graph.attention.decoders import DecoderReader, NotADecoder
from mmrewrite.rules.graph.attention.grouped import OPERATOR, GroupedWriter, require_kernel
from mmrewrite.rules.graph.attention.matching import (
    Attention,
    Declined,
    match,
    require_plain_numbers,
)
from mmrewrite.rules.graph.attention.multi_head import fuse_multi_head
from mmrewrite.rules.graph.attention.sizes import read_sizes_from_inputs


@GRAPH_REWRITERS.register_pass(
    "onnx",
    "onnxruntime",
    order=100,
    extra_checkers=(Optimizing(), NonStandardAllowed(f"{CONTRIB}::MultiHeadAttention")),
)
def fuse_attention(rewriter: GraphRewriter, model: ir.Model) -> int:
    if (rewriter.wanted_opset or model.opset_imports[""]) < 15:  # meant for older runtimes
        return 0
    found = [*filter(None, map(match, find_nodes(model, "MatMul", "Einsum")))]
    if not found:
        return 0
    reader, writer = DecoderReader(model, rewriter.note), GroupedWriter(model)

    def fuse(attention: Attention) -> None:
        if attention.last.graph is not model.graph:
            raise Declined("it is inside a branch or a loop")
        require_plain_numbers(attention)
        try:
            decoder = reader.read(attention)
            require_kernel(decoder, rewriter.cfg)
        except NotADecoder:
            fuse_multi_head(attention)
        except Declined as reason:
            try:
                fuse_multi_head(attention)
            except Declined:
                raise reason from None
        else:
            writer.write(decoder)

    reasons = Counter[str]()
    for attention in found:
        try:
            fuse(attention)
        except Declined as reason:
            reasons[str(reason)] += 1
    for text, count in reasons.items():
        rewriter.note(f"Attention was left unfused where {text} ({count} of {len(found)}).")
    if count := len(found) - reasons.total():
        model.opset_imports.setdefault(CONTRIB, 1)
        if any(node.op_type == OPERATOR for node in model.graph):
            read_sizes_from_inputs(model, writer.caches)
        tidy(model)
    return count
