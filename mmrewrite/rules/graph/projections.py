"""attention(x @ Wq, x @ Wk, x @ Wv)  ->  attention(x @ [Wq Wk Wv])

GroupQueryAttention takes the three side by side, so one product serves and nothing is cut apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import (
    add_initializer,
    attribute,
    constant,
    insert,
    made_by,
    only_user,
    operands,
    scalar,
    sizes_of,
    tidy,
    width_of,
)
from mmrewrite.rules.graph import CONTRIB, Optimizing


@dataclass
class _Projection:
    node: ir.Node  # MatMul or MatMulNBits
    bias: np.ndarray | None
    width: int

    @property
    def kind(self) -> tuple[object, ...]:
        """What projections must have in common to be merged."""
        node = self.node
        options = {name: attribute(node, name) for name in node.attributes if name != "N"}
        return node.op_type, node.inputs[0], [x and x.dtype for x in node.inputs], options


@GRAPH_REWRITERS.register_pass("onnx", "onnxruntime", order=120, extra_checkers=Optimizing())
def merge_projections(rewriter: GraphRewriter, model: ir.Model) -> int:
    count = 0
    for node in list(model.graph):
        if (node.domain, node.op_type) != (CONTRIB, "GroupQueryAttention") or not node.inputs[1]:
            continue
        parts = operands(node)[:3]
        packed = _cut_from(parts) or _merged(model, node, parts)
        if isinstance(packed, str):
            rewriter.note(f"Query, key and value were left apart where {packed}.")
            continue
        for index, value in enumerate((packed, None, None)):
            node.replace_input_with(index, value)
        count += 1
    if count:
        tidy(model)
    return count


def _cut_from(parts: Sequence[ir.Value]) -> ir.Value | None:
    """Return the value whose last axis holds these side by side, and no more."""
    nodes = [node for part in parts if (node := made_by(part, "Split", "Slice"))]
    if len(nodes) != len(parts) or len({node.inputs[0] for node in nodes}) != 1:
        return None
    whole, start = operands(nodes[0])[0], 0
    for part, node in zip(parts, nodes, strict=True):
        has_all_rows = sizes_of(part) == [*(sizes_of(whole) or [])[:-1], width_of(part)]
        if not has_all_rows or _start_of(part, node) != start:
            return None
        start += width_of(part)
    return whole if width_of(whole) == start else None


def _start_of(part: ir.Value, node: ir.Node) -> float | None:
    if node.op_type == "Split":
        return sum(width_of(each) or np.nan for each in node.outputs[: part.index()])
    is_in_order = len(node.inputs) < 5 or scalar(node.inputs[4]) == 1
    return scalar(node.inputs[1]) if is_in_order else None


def _merged(model: ir.Model, anchor: ir.Node, parts: Sequence[ir.Value]) -> ir.Value | str:
    """Return one product for all the parts, or say why there is none."""
    found = [each for part in parts if (each := _projection(part))]
    if len(found) != len(parts):
        return "they are not plain products with weights of their own"
    if any(each.kind != found[0].kind for each in found):
        return "they differ in their input or in how their weights are stored"
    first, options = found[0].node, {}
    if is_packed := first.op_type == "MatMulNBits":
        options = {name: attribute(first, name) for name in first.attributes}
        options["N"] = sum(each.width for each in found)
    stored = zip(*(each.node.inputs[1:] for each in found), strict=True)
    weights = [some[0] and _side_by_side(model, some, 0 if is_packed else 1) for some in stored]
    inputs = first.inputs[0], *weights
    merged = insert(anchor, first.op_type, *inputs, domain=first.domain, **options)
    merged.type = parts[0].type
    if all(each.bias is None for each in found):
        return merged
    biases = [np.zeros(x.width, np.float32) if x.bias is None else x.bias for x in found]
    return insert(anchor, "Add", merged, add_initializer(model, "bias", np.concatenate(biases)))


def _projection(value: ir.Value) -> _Projection | None:
    bias, width = None, width_of(value)
    if not width or not only_user(value):
        return None
    if add := made_by(value, "Add"):
        value, stored = sorted(operands(add), key=lambda each: each.is_initializer())
        if (bias := constant(stored, width)) is None or bias.shape != (width,):
            return None
    node = value.producer()
    if node is None or not only_user(value) or width_of(value) not in (0, width):
        return None
    is_packed = (node.domain, node.op_type) == (CONTRIB, "MatMulNBits") and len(node.inputs) <= 4
    is_plain = made_by(value, "MatMul") and len(operands(node)[1].shape or ()) == 2
    weights = operands(node)[1:]
    if not (is_packed or is_plain) or not all(
        each.is_initializer() and not each.is_graph_input() for each in weights
    ):
        return None
    return _Projection(node, bias, width) if only_user(weights[0]) else None


def _side_by_side(model: ir.Model, weights: Sequence[ir.Value], axis: int) -> ir.Value:
    """Store matrices as one, which is put together only while it is written."""
    from mmrewrite.onnx.streaming import concatenated

    arrays = [np.asarray(constant(weight, np.inf)) for weight in weights]
    return add_initializer(model, f"{weights[0].name}.merged", concatenated(arrays, axis))
