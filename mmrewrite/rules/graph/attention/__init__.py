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
from mmrewrite.rules.graph.attention.decoders import Decoder, DecoderReader, NotADecoder
from mmrewrite.rules.graph.attention.grouped import GroupedWriter, require_kernel
from mmrewrite.rules.graph.attention.matching import (
    Attention,
    Declined,
    looks_like_attention,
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
    softmaxes = find_nodes(model, "Softmax")
    if not softmaxes:
        return 0
    found = [*filter(None, map(match, find_nodes(model, "MatMul", "Einsum")))]
    matched = {each.softmax for each in found}
    unknown = sum(node not in matched and looks_like_attention(node) for node in softmaxes)
    reasons = Counter({"it does more than scale, cap and mask its scores": unknown})
    fuser = _Fuser(model, rewriter)
    for attention in found:
        try:
            fuser.fuse(attention)
        except Declined as reason:
            reasons[str(reason)] += 1
    total = len(found) + unknown
    for text, count in (+reasons).items():
        rewriter.note(f"Attention was left unfused where {text} ({count} of {total}).")
    if count := total - reasons.total():
        model.opset_imports.setdefault(CONTRIB, 1)
    if fuser.decoders:
        caches = [x.past for each in fuser.decoders for x in (each.key, each.value)]
        read_sizes_from_inputs(model, {each.value for each in caches if each})
    if found:
        tidy(model)
    return count


class _Fuser:
    def __init__(self, model: ir.Model, rewriter: GraphRewriter):
        self.decoders: list[Decoder] = []
        self._model, self._rewriter = model, rewriter
        self._reader = DecoderReader(model, rewriter.note)
        self._writers: dict[object, GroupedWriter] = {
            graph: GroupedWriter(model, graph) for graph in model.graphs()
        }

    def fuse(self, attention: Attention) -> None:
        """Put a kernel in the place of an attention, or raise `Declined`."""
        require_plain_numbers(attention)
        try:
            decoder = self._reader.read(attention)
            require_kernel(decoder, self._rewriter.cfg)
        except NotADecoder:
            self._fuse_multi_head(attention)
        except Declined as reason:
            try:
                self._fuse_multi_head(attention)
            except Declined:
                raise reason from None
            self._rewriter.note(f"A decoder got MultiHeadAttention where {reason}.")
        else:
            self._writers[attention.last.graph].write(decoder)
            self.decoders.append(decoder)

    def _fuse_multi_head(self, attention: Attention) -> None:
        if attention.last.graph is not self._model.graph:
            raise Declined("it is inside a branch or a loop")
        fuse_multi_head(attention)
