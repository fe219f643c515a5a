"""Find the opset that a model needs, and take the model down to it one opset at a time.

onnx's own converter is not used: it has no step down for most operators, and copies the weights.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import NamedTuple

import onnx
import onnx_ir as ir

from mmrewrite.onnx.graphs import operands, substitute, tidy
from mmrewrite.onnx.opsets.older_forms import FORMS, Editor, NoOlderForm
from mmrewrite.onnx.runtime_kernels import fit_older_opset, standard_schema

OLDEST, NEWEST = 11, 18  # the opsets between which the older forms are known


class Need(NamedTuple):
    """A node, and the lowest opset that has it."""

    opset: int
    node: ir.Node | None


def newest_need(model: ir.Model) -> Need:
    """Return what the translations wrote for the latest opset, in a model not yet converted."""
    needs = [
        Need(max(node.version or 0, _first_opsets().get(node.op_type, 0)), node)
        for node in model.graph.all_nodes()
        if not node.domain
    ]
    return max(needs, key=lambda need: need.opset, default=Need(0, None))


def lower_opset(
    model: ir.Model, wanted: int, positive: Collection[str] = ()
) -> tuple[ir.Model, ir.Node | None]:
    """Return a copy at the lowest opset from `wanted` up, and the node that keeps it higher.

    `positive` names the dynamic axes whose size is never 0. The copy shares the weights.
    """
    if not max(wanted, OLDEST) < model.opset_imports[""] <= NEWEST:
        return model, None
    if any(value.dtype is None for node in model.graph.all_nodes() for value in operands(node)):
        ir.passes.common.ShapeInferencePass(False, strict_mode=False, data_prop=False)(model)
    copy = model.clone()
    if need := _descend(copy, max(wanted, OLDEST), positive):  # that step was left half done
        _descend(copy := model.clone(), need.opset, positive)
    tidy(copy)
    return copy, need and need.node


def _descend(model: ir.Model, wanted: int, positive: Collection[str]) -> Need | None:
    for opset in range(model.opset_imports[""], wanted, -1):
        for node in [node for node in model.graph.all_nodes() if not node.domain]:
            schema = standard_schema(node.op_type, opset)
            try:
                if schema and schema.since_version == opset:
                    _step_down(node, schema, Editor(node, positive))
            except NoOlderForm:
                return Need(opset, node)
        model.opset_imports[""] = opset - 1
    return None


def _step_down(node: ir.Node, schema: onnx.defs.OpSchema, editor: Editor) -> None:
    """Rewrite a node for the opset before `schema`'s, or raise `NoOlderForm`."""
    opset, form = schema.since_version - 1, FORMS.get((node.op_type, schema.since_version))
    made = form(editor, *node.inputs) if form else None
    if made is None:
        _drop_new_attributes(node, schema, standard_schema(node.op_type, opset))
    else:
        made = made if isinstance(made, list) else [made]
        for old, new in zip(node.outputs, made, strict=False):
            substitute(old, new)
        assert node.graph is not None
        node.graph.remove(node, safe=True)
    kept = [node] if made is None else []
    if not all(fit_older_opset(each, opset) for each in editor.nodes + kept):
        raise NoOlderForm


def _drop_new_attributes(
    node: ir.Node, schema: onnx.defs.OpSchema, older: onnx.defs.OpSchema | None
) -> None:
    """What a later opset added can go if it has its default value."""
    if older is None or any(node.inputs[older.max_input :]):
        raise NoOlderForm
    node.resize_inputs(min(len(node.inputs), older.max_input))
    for name in (node.attributes.keys() & schema.attributes.keys()) - older.attributes.keys():
        default = schema.attributes[name].default_value
        if not default.type or ir.from_proto(default).value != node.attributes[name].value:
            raise NoOlderForm
        del node.attributes[name]


@functools.cache
def _first_opsets() -> dict[str, int]:
    schemas = sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: -s.since_version)
    return {schema.name: schema.since_version for schema in schemas if not schema.domain}
