"""A copy of TensorRT's ONNX file that ONNX Runtime's CPU kernels run as TensorRT's types say.

They have no bfloat16. They run float16 in float32 with no rounding between nodes, which would hide
an overflow from the check.
"""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from mmrewrite.onnx.graphs import cast_after, cast_before, operands, tidy
from mmrewrite.onnx.runtime_kernels import cast_around

HALF, SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT
_TYPED_OTHERWISE = ("Cast", "CastLike", "If", "Loop", "Scan")


def save_cpu_copy(source: Path, target: Path) -> bool:
    """Write `target` if it would differ, and say whether it did. External weights are shared."""
    model = ir.load(source)
    changes = len(cast_around(model)) + sum(map(_round_results, list(model.graph.all_nodes())))
    if changes:
        tidy(model)
        ir.save(model, target)
    return bool(changes)


def _round_results(node: ir.Node) -> bool:
    """op(x) = op(x.float()).half()"""
    halves = [value for value in node.outputs if value.dtype == HALF]
    if node.domain or node.op_type in _TYPED_OTHERWISE or "dtype" in node.attributes:
        return False
    if not halves or all(value.dtype != HALF for value in operands(node)):
        return False
    for index, value in enumerate(node.inputs):
        if value is not None and value.dtype == HALF:
            node.replace_input_with(index, cast_before(node, value, SINGLE))
    for value in halves:
        cast_after(node, value, SINGLE, HALF)
    return True
