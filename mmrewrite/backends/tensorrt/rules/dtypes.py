"""Keep each operator to the dtypes that TensorRT documents for it."""

from __future__ import annotations

import torch

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.builder import Value, constant
from mmrewrite.onnx.builder.replacement import NodeBuilder
from mmrewrite.onnx.graphs import (
    cast_after,
    cast_before,
    find_nodes,
    holds_flags,
    operands,
)
from mmrewrite.rules.graph import node_rule

# An operator that it lacks for some dtypes -> those dtypes, and the one that it computes in.
_CASTS = {
    "Equal": (("BOOL",), "INT32"),
    "Pad": (("BOOL",), "INT32"),
    "ScatterND": (("BOOL",), "INT32"),
    "NonZero": (("BOOL", "INT32", "INT64"), "FLOAT"),
    "CumSum": (("INT32", "INT64"), "FLOAT"),
}


@node_rule("CumSum", backend="tensorrt", order=890)
def integer_sums_by_digits(g: NodeBuilder, x: Value, axis: Value) -> Value | None:
    """cumsum(x) = sum of 256**k cumsum(digit k of x). Its CumSum takes floats only.

    This is exact for any integers up to a length of 65,536.
    """
    if x.dtype not in (torch.int32, torch.int64) or holds_flags(x.onnx):
        return None
    total = constant(0, x.dtype)
    for place in range(x.dtype.itemsize):
        rest = x / 256  # of integers, this truncates
        sums = g.again((x - rest * 256).to(torch.float32), axis).to(x.dtype)
        total, x = total + sums * 256**place, rest
    return total


@GRAPH_REWRITERS.register_pass("onnx", "tensorrt", order=900)
def documented_dtypes(rewriter: GraphRewriter, model: ir.Model) -> int:
    """op(x) = op(x.to(wider)).to(x.dtype), where TensorRT documents op for the wider dtype only."""
    changes = 0
    for node in find_nodes(model, *_CASTS):
        lacking, wider = _CASTS[node.op_type]
        dtype = operands(node)[0].dtype
        if dtype is None or dtype.name not in lacking:
            continue
        for index, value in enumerate(node.inputs[:1] if node.op_type == "CumSum" else node.inputs):
            if value is not None and value.dtype == dtype:
                node.replace_input_with(index, cast_before(node, value, ir.DataType[wider]))
        if node.op_type not in ("Equal", "NonZero"):
            cast_after(node, node.outputs[0], ir.DataType[wider], dtype)
        if node.op_type == "CumSum":
            rewriter.note("An integer CumSum runs in float32, which is exact up to 2**24.")
        changes += 1
    return changes
