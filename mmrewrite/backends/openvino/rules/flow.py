"""Keep OpenVINO's CPU runtime from giving wrong results after an If or a Loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import find_nodes, made_by, operands

# What it may compute without a copy, or find to change nothing.
_VIEWS = "Identity Reshape Flatten Squeeze Unsqueeze Cast Expand Slice Split Gather Transpose"


@GRAPH_REWRITERS.register_pass("onnx", "openvino", order=980)
def skip_loops_without_a_step(rewriter: GraphRewriter, model: ir.Model) -> int:
    """loop(n, going, *state) = if n > 0 and going: the same, else: state.

    A Loop that takes no step gives the results of the call before.
    """
    return sum(map(_guard, find_nodes(model, "Loop")))


def _guard(loop: Any) -> bool:
    tape, tests = ir.tape.Tape(), []
    for value in loop.inputs[:2]:
        fixed = value and ir.convenience.get_const_tensor(value)
        if value is not None and (fixed is None or not fixed.numpy() > 0):
            number = tape.op("Cast", [value], {"to": ir.DataType.INT64})
            tests.append(tape.op("Greater", [number, tape.op("Constant", [], {"value_int": 0})]))
    state, stacked = loop.inputs[2:], loop.outputs[len(loop.inputs) - 2 :]
    if not tests or any(value.shape is None or value.dtype is None for value in stacked):
        return False
    test = tape.op("And", tests) if len(tests) > 1 else tests[0]
    idle = ir.tape.Tape()
    unchanged = [idle.op("Identity", [value]) for value in state]
    unchanged += [_empty(idle, [0, *_row(value)], value.dtype) for value in stacked]
    results = [ir.Value(shape=value.shape, type=value.type) for value in loop.outputs]
    for position, (result, value) in enumerate(zip(results, loop.outputs, strict=True)):
        result.name, value.name = value.name, f"{loop.name}_looped_{position}"
        unchanged[position].name, unchanged[position].type = f"{value.name}_idle", value.type
    ir.convenience.replace_all_uses_with(loop.outputs, results, replace_graph_outputs=True)
    graph = loop.graph
    graph.insert_before(loop, tape.nodes)
    graph.remove(loop)
    branches = {
        "then_branch": ir.Graph([], loop.outputs, nodes=[loop], name=f"{loop.name}_runs"),
        "else_branch": ir.Graph([], unchanged, nodes=idle.nodes, name=f"{loop.name}_idles"),
    }
    graph.insert_after(tape.nodes[-1], ir.node("If", [test], branches, outputs=results))
    return True


def _row(stacked: Any) -> list[int]:
    return [size if isinstance(size, int) else 0 for size in stacked.shape[1:]]


def _empty(tape: ir.tape.Tape, shape: Sequence[int], dtype: ir.DataType) -> ir.Value:
    sizes = tape.op("Constant", [], {"value_ints": list(shape)})
    return tape.op("ConstantOfShape", [sizes], {"value": ir.tensor(np.zeros(1, dtype.numpy()))})


@GRAPH_REWRITERS.register_pass("onnx", "openvino", order=970)
def compute_empty_constants(rewriter: GraphRewriter, model: ir.Model) -> int:
    """It reads an empty constant as a scalar, so "no detections" would come out as one of zero.

    An empty list of sizes or axes is left, as its readers expect that.
    """
    changes = 0
    for graph in (model.graph, *model.graph.subgraphs()):
        made = [node.outputs[0] for node in graph if node.op_type == "Constant"]
        for value in (*graph.initializers.values(), *made):
            tensor = ir.convenience.get_const_tensor(value)
            uses = [use for use in value.uses() if _takes_data(use)]
            if tensor is None or tensor.size or not (uses or value.is_graph_output()):
                continue
            tape = ir.tape.Tape()
            empty = _empty(tape, tensor.shape.numpy(), tensor.dtype)
            empty.shape, empty.type = value.shape, value.type
            if len(graph):
                graph.insert_before(graph[0], tape.nodes)
            else:
                graph.extend(tape.nodes)
            for use in uses:
                use.node.replace_input_with(use.idx, empty)
            for position, output in enumerate(graph.outputs):
                if output is value:
                    name, value.name = value.name, f"{value.name}_constant"
                    graph.outputs[position], empty.name = empty, name
            changes += 1
    return changes


def _takes_data(use: Any) -> bool:
    kind = use.node.op_type
    return kind in ("Loop", "Concat", "Where") or (use.idx == 0 and kind != "ConstantOfShape")


@GRAPH_REWRITERS.register_pass("onnx", "openvino", order=990)
def copy_results_of_branches(rewriter: GraphRewriter, model: ir.Model) -> int:
    """y = expand(y, shape(y)), for each result of an If that has a dynamic size.

    Without the copy, its CPU runtime gives garbage on a call whose sizes are the largest so far.
    """
    made = [(node, y) for node in find_nodes(model, "If") for y in node.outputs]
    results = [(node, y) for node, y in made if y.uses() and not _is_static(y)]
    for node, y in results:
        tape, uses = ir.tape.Tape(), tuple(y.uses())
        copy = tape.op("Expand", [y, tape.op("Shape", [y])])
        copy.shape, copy.type = y.shape, y.type
        node.append(tape.nodes)
        for use in uses:
            use.node.replace_input_with(use.idx, copy)
    return len(results)


def _is_static(value: ir.Value) -> bool:
    return value.shape is not None and bool(value.shape.is_static())


@GRAPH_REWRITERS.register_pass("onnx", "openvino", order=995)
def copy_outputs_that_subgraphs_read(rewriter: GraphRewriter, model: ir.Model) -> int:
    """Its reader makes such a value an output of the subgraph too, in the place of another."""
    changes = 0
    for graph in (model.graph, *model.graph.subgraphs()):
        for position, value in enumerate(graph.outputs):
            if any(node.graph is not graph for node in value.consumers()):
                copy = ir.Value(name=value.name, shape=value.shape, type=value.type)
                graph.append(ir.node("Identity", [value], outputs=[copy]))
                graph.outputs[position], value.name = copy, f"{value.name}_shared"
                changes += 1
    return changes


@GRAPH_REWRITERS.register_pass("onnx", "openvino", order=975)
def copy_swapped_loop_variables(rewriter: GraphRewriter, model: ir.Model) -> int:
    """It hands what a loop carries to the next step one by one, so a view of another is lost."""
    changes = 0
    for loop in find_nodes(model, "Loop"):
        body = loop.attributes["body"].as_graph()
        for position, own in enumerate(body.inputs[1:]):
            value = source = body.outputs[position]
            while view := made_by(source, *_VIEWS.split()):
                source = operands(view)[0]
            if source is not own and source in body.inputs:
                copy = ir.Value(name=f"{value.name}_copy", shape=value.shape, type=value.type)
                same = "Or" if value.dtype == ir.DataType.BOOL else "Max"
                body.append(ir.node(same, [value, value], outputs=[copy]))
                body.outputs[position] = copy
                changes += 1
    return changes
