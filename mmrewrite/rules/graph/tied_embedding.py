"""x @ Transpose(table)  ->  FusedMatMul(x, table, transB=1), for a table that is also looked up

ONNX Runtime would work the Transpose out when it loads the file, into a second copy.
"""

from __future__ import annotations

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import (
    attribute,
    find_nodes,
    insert,
    is_float32,
    is_op,
    made_by,
    operands,
    substitute,
    tidy,
)
from mmrewrite.rules.graph import CONTRIB, NonStandardAllowed, Optimizing, backend_setting


@GRAPH_REWRITERS.register_pass(
    "onnx",
    "onnxruntime",
    order=130,
    extra_checkers=(Optimizing(), NonStandardAllowed(f"{CONTRIB}::FusedMatMul")),
)
def share_tied_embedding(rewriter: GraphRewriter, model: ir.Model) -> int:
    if (rewriter.wanted_opset or model.opset_imports[""]) < 15:  # meant for older runtimes
        return 0
    precision = str(backend_setting(rewriter.cfg, "precision")).lower()
    is_half = precision == "fp16" or backend_setting(rewriter.cfg, "fp16_mode")
    count = 0
    for node in find_nodes(model, "MatMul"):
        x, weight = operands(node)
        if (table := _table_under(weight)) is None or len(x.shape or ()) < 2:
            continue
        if is_half or not is_float32(table):
            rewriter.note("A tied embedding was left to be copied where it is not in float32.")
            continue
        substitute(node.outputs[0], insert(node, "FusedMatMul", x, table, domain=CONTRIB, transB=1))
        count += 1
    if count:
        model.opset_imports.setdefault(CONTRIB, 1)
        tidy(model)
    return count


def _table_under(weight: ir.Value) -> ir.Value | None:
    turn = made_by(weight, "Transpose")
    if turn is None or attribute(turn, "perm", (1, 0)) != (1, 0):
        return None
    table = operands(turn)[0]
    is_looked_up = any(is_op(node, "Gather") for node in table.consumers())
    return (
        table if table.is_initializer() and len(table.shape or ()) == 2 and is_looked_up else None
    )
