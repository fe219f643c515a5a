"""Give the axes of an ONNX file's outputs the names that `dynamic_axes` has for them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from mmrewrite.core.sections import Section, add_section
from mmrewrite.deploy.records import CapturedFunction
from mmrewrite.errors import ConfigError
from mmrewrite.onnx.graphs import substitute
from mmrewrite.runtime.axes import read_axes


def name_output_axes(captured: CapturedFunction) -> None:
    """Edit the ONNX model. The signature keeps to the sizes that are known to be an input's."""
    model, request = captured.capture.onnx, captured.function.request
    given = request.given_axes
    if model is None or not captured.function.backend.keeps_onnx or not isinstance(given, Mapping):
        return
    notes: list[str] = []
    for value in list(model.graph.outputs):
        if value.name in given and value.shape is not None:
            notes += _name(value, given[value.name] or {}, captured.function.signature.axes)
    if notes:
        add_section(Section("Names of output axes", notes))


def _name(value: ir.Value, given: object, inputs_axes: Mapping[str, object]) -> Iterator[str]:
    """Name the axes of one output, and yield what the report should say of that."""
    assert value.shape is not None and value.name
    shape = value.shape.copy()
    try:
        axes = read_axes(given, [0] * len(shape), value.name)
    except ConfigError as error:
        yield f"The axes of {value.name} are not named. {error}"
        return
    for number, axis in axes.items():
        if axis.name in inputs_axes and str(shape[number]) != axis.name:
            yield (
                f"Axis {number} of {value.name} is named {axis.name!r}, as the config asks. Its "
                "size may differ from that of the input's axis of that name."
            )
        shape[number] = axis.name
    if shape != value.shape:
        _behind_identity(value).shape = shape


def _behind_identity(value: ir.Value) -> ir.Value:
    """A runtime takes two axes of one name to have one size. So no node may read the new names."""
    output, producer = ir.Value(name=f"{value.name}_named"), value.producer()
    assert producer is not None  # each output has a node of its own
    readers = list(value.uses())
    substitute(value, output)
    for node, index in readers:
        node.replace_input_with(index, value)
    producer.append(ir.node("Identity", [value], outputs=[output]))
    return output
