"""Sigmoid(x)  ->  1 / (1 + Exp(-x)), where a logarithm or a divisor is made of it

ONNX Runtime's `Sigmoid` is right to about 1e-7 in absolute terms, and is 0 below about -17. That
serves a gate, but `log(sigmoid(x))` and `p / p.sum()` need the digits of small results.
"""

from __future__ import annotations

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.builder import Value
from mmrewrite.onnx.builder.replacement import NodeBuilder, replace_nodes
from mmrewrite.onnx.graphs import find_nodes

# Through these, a small value stays small.
_PASSING = {
    "Add", "Cast", "Clip", "Concat", "Div", "Expand", "Gather", "GatherElements", "GatherND",
    "Identity", "Max", "Min", "Mul", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd",
    "ReduceSum", "Reshape", "Slice", "Split", "Squeeze", "Sub", "TopK", "Transpose", "Unsqueeze",
    "Where",
}  # fmt: skip


@GRAPH_REWRITERS.register_pass("onnx", "onnxruntime", order=800)
def keep_sigmoid_tails(rewriter: GraphRewriter, model: ir.Model) -> int:
    if not find_nodes(model, "Sigmoid"):
        return 0
    magnified = _magnified(model)

    def from_exp(g: NodeBuilder, x: Value) -> Value | None:
        return 1 / (1 + (-x).exp()) if g.replaced in magnified else None

    return replace_nodes(model, ["Sigmoid"], from_exp)


def _magnified(model: ir.Model) -> set[ir.Node]:
    """Return the nodes whose results reach a logarithm or a divisor."""
    pending = [node.inputs[-1] for node in find_nodes(model, "Log", "Div", "Reciprocal")]
    found = set[ir.Node]()
    while pending:
        value = pending.pop()
        if value is not None and (node := value.producer()) and node not in found:
            found.add(node)
            pending += node.inputs if node.op_type in _PASSING else ()
    return found
