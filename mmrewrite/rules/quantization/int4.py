"""torchao's 4-bit linear layer for the CPU: W = q * scale + zero, in groups of input features."""

from __future__ import annotations

import functools

import torch

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx.builder import Value, constant
from mmrewrite.rewriters.operator_lowering import translate_by
from mmrewrite.rules.operators.folding import weights_of

_PRODUCT = "aten._weight_int4pack_mm_for_cpu.default"
_ROWS = 256  # of the identity, at a time


@GRAPH_REWRITERS.register_pass("decomposed", ir="onnx", order=890)
def unpack_int4_weights(rewriter: GraphRewriter, program: torch.export.ExportedProgram) -> int:
    """The packing depends on the processor, so the kernel unpacks: q = I q, at a scale of 1."""
    nodes = [node for node in program.graph.nodes if str(node.target) == _PRODUCT]
    weights = weights_of(program) if nodes else {}
    nodes = [node for node in nodes if node.args[1].name in weights]
    for node in nodes:
        _, packed, group, grids = node.args
        count, width, _ = grids.meta["val"].shape
        unit = torch.tensor([1.0, 0.0]).repeat(count, width, 1)
        identity = torch.eye(count * group).split(_ROWS)
        rows = [node.target(part, weights[packed.name], group, unit) for part in identity]
        integers = torch.cat(rows).to(torch.int8).view(count, group, width)
        translate_by(node, functools.partial(_product, integers))
    return len(nodes)


def _product(integers: torch.Tensor, x: Value, packed: Value, group: int, grids: Value) -> Value:
    scale, zero = (grids.take(2, index).unsqueeze(1).to(torch.float32) for index in (0, 1))
    weight = constant(integers).to(torch.float32) * scale + zero
    return x.to(torch.float32) @ weight.reshape(-1, integers.shape[2])  # type: ignore[no-any-return]
