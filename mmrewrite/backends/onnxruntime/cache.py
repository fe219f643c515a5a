"""Tell whether ONNX Runtime can extend a file's key-value cache where it lies."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir

_PAST_TO_PRESENT = {3: 1, 4: 2}  # of GroupQueryAttention's inputs and outputs


def extends_in_place(model: ir.Model, count: int) -> bool:
    """Whether each of the last `count` inputs may be one long buffer with its output.

    GroupQueryAttention takes the cache's length from another input. Any other node would read the
    buffer's.
    """
    inputs, outputs = list(model.graph.inputs), list(model.graph.outputs)
    return count > 0 and all(map(_is_extended, inputs[-count:], outputs[-count:]))


def _is_extended(past: ir.Value, present: ir.Value) -> bool:
    if len(past.uses()) != 1 or not all(map(_reads_up_to_a_length, present.consumers())):
        return False
    ((node, index),) = past.uses()
    is_attention = node.op_type == "GroupQueryAttention" and present.producer() is node
    return is_attention and _PAST_TO_PRESENT.get(index) == present.index()


def _reads_up_to_a_length(node: ir.Node) -> bool:
    """As the fused attention's branch for rows that see nothing does."""
    from mmrewrite.onnx.graphs import is_op, scalar

    return is_op(node, "Slice") and scalar(node.inputs[1]) == 0 and scalar(node.inputs[2]) is None
