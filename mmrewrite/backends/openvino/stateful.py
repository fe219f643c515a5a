"""Turn a decoder's key-value cache into variables, which OpenVINO keeps between calls."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mmrewrite.runtime.sessions.openvino import BEAM_INDEX, import_openvino

if TYPE_CHECKING:
    import onnx_ir as ir

ATTENTION, DOMAIN = "ScaledDotProductAttention", "org.openvinotoolkit"


def mark_attention(model: ir.Model) -> None:
    """softmax(s * q @ k.T + mask) @ v  ->  ScaledDotProductAttention(q, k, v, mask, s)

    OpenVINO extends a cache in place only inside that operator, and doesn't find it by itself.
    """
    from mmrewrite.onnx.graphs import find_nodes, insert, operands, substitute, tidy
    from mmrewrite.rules.graph.attention.matching import AS_IT_IS, match

    for found in filter(None, map(match, find_nodes(model, "MatMul"))):
        scores, qkv = found.scores, (found.query, found.key, found.value)
        is_plain = not scores.cap and [node.op_type for node, _ in scores.steps] == ["Add"]
        if is_plain and found.last.graph is model.graph:
            (add, index), last = scores.steps[0], found.last
            inputs: list[Any] = [
                x.value if x.perm == AS_IT_IS else insert(last, "Transpose", x.value, perm=x.perm)
                for x in qkv
            ]
            inputs += [operands(add)[1 - index], float(scores.scale)]
            substitute(last.outputs[0], insert(last, ATTENTION, *inputs, domain=DOMAIN))
            model.opset_imports[DOMAIN] = 1
    tidy(model)


def attention_reader() -> Any:
    """Return the extension with which OpenVINO reads what `mark_attention` wrote."""
    op = import_openvino().opset13
    from openvino.frontend.onnx import ConversionExtension

    def read(node: Any) -> Any:
        return op.scaled_dot_product_attention(*map(node.get_input, range(5))).outputs()

    return ConversionExtension(ATTENTION, DOMAIN, read)


def make_stateful(model: Any, count: int) -> Any:
    """Return the model without its last `count` inputs and outputs, and with `beam_idx`.

    past  ->  Gather(ReadValue(variable), beam_idx),  and  present  ->  Assign(variable)

    That is the form in which the CPU plugin fuses a cache into attention, and extends it in place.
    A variable has its input's name, and starts with no tokens, for a batch as long as `beam_idx`.
    """
    ov = import_openvino()
    op, inputs, outputs = ov.opset13, model.get_parameters(), model.get_results()
    beams = op.parameter([-1], ov.Type.i32, BEAM_INDEX)
    batch, sinks = op.shape_of(beams), []
    for past, present in zip(inputs[-count:], outputs[-count:], strict=True):
        info = ov.op.util.VariableInfo()
        info.data_shape, info.data_type = past.get_partial_shape(), past.get_element_type()
        info.variable_id = past.get_friendly_name()
        variable = ov.op.util.Variable(info)
        others = op.constant([size.get_min_length() for size in info.data_shape][1:], ov.Type.i64)
        empty = op.broadcast(op.constant(0, info.data_type), op.concat([batch, others], 0))
        kept = op.gather(op.read_value(empty, variable), beams, op.constant(0, ov.Type.i64))
        for reader in past.output(0).get_target_inputs():
            reader.replace_source_output(kept.output(0))
        sinks.append(op.assign(present.input_value(0).get_node(), variable))
    return ov.Model(outputs[:-count], sinks, [*inputs[:-count], beams], "model")
