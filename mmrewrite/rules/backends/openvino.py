"""Avoid the ONNX operators that OpenVINO's reader lacks, or reads as something else."""

from __future__ import annotations

from typing import Any

from mmrewrite.graph import GRAPH_REWRITERS
from mmrewrite.rewriters.onnx_builder import Builder
from mmrewrite.rules.operators.common import translation
from mmrewrite.rules.operators.fourier import inverse_real_transform
from mmrewrite.rules.operators.resizing import resample


@translation("_fft_c2r", backend="openvino", numbers="complex")
def two_sided_inverse_transform(g: Builder, *args: Any) -> Any:
    """Its one-sided inverse DFT has one axis fewer than ONNX's."""
    return inverse_real_transform(g, *args)


@translation("_upsample_bilinear2d_aa.default _upsample_bicubic2d_aa.default", backend="openvino")
def antialiasing_by_taps(g: Builder, x: Any, *args: Any) -> Any:
    """It ignores Resize's `antialias`."""
    return resample(g, x, *args)


@GRAPH_REWRITERS.register_pass("onnx", "openvino", order=900)
def plain_transforms(rewriter: Any, model: Any) -> int:
    """Leave only two-sided DFTs along axis 1: rfft(x) = fft(x)[: n // 2 + 1].

    It ignores the `axis` input, and its one-sided DFT takes the last axis, of 1, for data.
    """
    nodes = [node for node in model.graph.all_nodes() if node.op_type == "DFT"]
    if not nodes:
        return 0
    import onnx_ir as ir

    changes = 0
    for node in nodes:
        shape = node.inputs[0].shape or node.outputs[0].shape
        inverse, onesided = (node.attributes.get_int(name, 0) for name in ("inverse", "onesided"))
        if shape is not None and not (inverse and onesided):
            tape = ir.tape.Tape()
            result = _transform(tape, node, len(shape), rewriter.opset)
            ir.convenience.replace_nodes_and_values(
                node.graph, node, [node], tape.nodes, node.outputs, [result]
            )
            changes += 1
    return changes


def _transform(tape: Any, node: Any, rank: int, opset: int) -> Any:
    import onnx_ir as ir

    def vector(number: int) -> Any:
        return tape.op("Constant", [], {"value_ints": [number]})

    x, length, given = (*node.inputs, None, None)[:3]
    axis = node.attributes.get_int("axis", 1 if opset < 20 else -2)
    axis = axis if given is None else int(ir.convenience.get_const_tensor(given).numpy())
    order = list(range(rank))
    order[1], order[axis] = order[axis], order[1]
    inputs = [tape.op("Transpose", [x], {"perm": order}), length]
    inputs += [tape.op("Constant", [], {"value_int": 1})] if opset >= 20 else []
    z = tape.op("DFT", inputs, {"inverse": node.attributes.get_int("inverse", 0)})
    if node.attributes.get_int("onesided", 0):
        half = tape.op("Div", [tape.op("Gather", [tape.op("Shape", [z]), vector(1)]), vector(2)])
        z = tape.op("Slice", [z, vector(0), tape.op("Add", [half, vector(1)]), vector(1)])
    return tape.op("Transpose", [z], {"perm": order})
