"""Translate the branch and loop operators. The exporter has made a function of each subgraph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from torch.onnx._internal.exporter._torchlib.ops.hop import call_op

from mmrewrite.capture.control_flow.subgraphs.flow_operators import IF, LOOP

_CALLEE = "mmrewrite_callee"


def _values(operands: Sequence[Any]) -> list[ir.Value]:
    """A size may have turned out to be a constant."""
    return [
        item if isinstance(item, ir.Value) else call_op("Constant", value=ir.tensor(item))[0]
        for item in operands
    ]


def _like(value: ir.Value, name: str) -> ir.Value:
    return ir.Value(name=name, type=value.type, shape=value.shape and value.shape.copy())


def _forget_sizes(function: ir.Function) -> None:
    """A size may hold on one side only, and the optimizer carries it out through any copy."""
    values = list(function.inputs)
    for node in function.all_nodes():
        values += node.outputs
        if _CALLEE in node.meta:
            _forget_sizes(node.meta[_CALLEE])
    for value in values:
        if value.shape and value.const_value is None:
            value.shape = ir.Shape([None] * len(value.shape))


def _graph(function: ir.Function, inputs: list[ir.Value], operands: list[ir.Value]) -> ir.Graph:
    name = function.name
    outputs = [_like(value, f"{name}_result_{i}") for i, value in enumerate(function.outputs)]
    call = ir.Node(function.domain, name, [*inputs, *operands], outputs=outputs)
    call.meta[_CALLEE] = function
    return ir.Graph(inputs, outputs, nodes=[call], name=name)


def _if(condition: Any, then: Any, otherwise: Any, operands: Any) -> Sequence[ir.Value]:
    operands = _values(operands)
    for side in (then, otherwise):
        _forget_sizes(side)
    return call_op(
        "If",
        condition,
        _num_outputs=len(then.outputs),
        then_branch=_graph(then, [], operands),
        else_branch=_graph(otherwise, [], operands),
    )


def _loop(limit: Any, going: Any, body: Any, carried: Any, operands: Any) -> Sequence[ir.Value]:
    parameters = body.inputs[: 1 + len(carried)]
    inputs = [_like(value, f"{body.name}_parameter_{i}") for i, value in enumerate(parameters)]
    graph = _graph(body, inputs, _values(operands))
    graph.inputs.insert(1, _like(going, f"{body.name}_going"))
    return call_op("Loop", limit, going, *carried, _num_outputs=len(body.outputs) - 1, body=graph)


TRANSLATIONS: dict[Any, Any] = {IF: _if, LOOP: _loop}
