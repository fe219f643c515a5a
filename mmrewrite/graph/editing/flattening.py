"""Inline the graphs of a traced module's submodules into one."""

from __future__ import annotations

import copy
from typing import Any, cast

from torch import fx

from mmrewrite.graph.editing.insertion import copy_node
from mmrewrite.graph.effects import erase, first_operand, operands, outputs_of, outside_writers
from mmrewrite.graph.layout import TreeSpec
from mmrewrite.graph.module import Holder, TracedModule, callee_of, join
from mmrewrite.graph.routine import Routine, flatten_call
from mmrewrite.graph.runtime import pick, rebuild, updated
from mmrewrite.graph.sources import SELF, follow, rebased, root_of, source_of_path


def flatten(traced: TracedModule) -> TracedModule:
    """Submodules stay as holders of their weights, so that the `state_dict` keeps its keys."""
    flat = copy.deepcopy(traced)
    old, graph = flat.routine, fx.Graph()
    inputs = [copy_node(graph, node, {}, node.name) for node in old.inputs()]
    graph.output(_inline(graph, flat, "", inputs)[0])
    for node in reversed(graph.nodes):
        if not node.users and (node.op == "get_attr" or node.target is rebuild):
            erase(node)
    flat.routine = Routine(graph, old.signature, old.takes, old.gives)
    for module in flat.modules():
        if isinstance(module, TracedModule) and module is not flat:
            flat.routine.stale |= module.routine.stale
            del module.routine
            module.__class__ = Holder  # type: ignore[assignment]
    flat.routine.stale |= old.stale or _has_repeats(traced)
    return flat


def _has_repeats(traced: TracedModule) -> bool:
    """A graph that serves several calls has the shapes of the first."""
    owners = [module for module in traced.modules() if isinstance(module, TracedModule)]
    callees = [callee_of(owner, node) for owner in owners for node in owner.routine.graph.nodes]
    called = [callee for callee in callees if callee is not None]
    return len(called) != len(set(called))


def _inline(
    graph: fx.Graph, module: TracedModule, path: str, inputs: list[Any]
) -> tuple[list[Any], list[fx.Node]]:
    """Copy a module's operations. Return its outputs, and the writers that are seen outside it."""
    source = module.routine.graph
    copies: dict[fx.Node, Any] = dict(zip(module.routine.inputs(), inputs, strict=True))
    writers: dict[fx.Node, list[fx.Node]] = {}  # by inlined call
    for node in source.nodes:
        if node.op in ("placeholder", "output"):
            continue
        if callee := callee_of(module, node):
            leaves = _arguments(callee.routine, node, copies)
            outputs, writers[node] = _inline(
                graph, callee, join(path, str(first_operand(node).target)), leaves
            )
            copies[node] = callee.routine.gives.unflatten(outputs)
        elif node.target is pick and node.args[0] in writers:
            copies[node] = follow(copies[node.args[0]], node.args[1])
        else:
            copies[node] = _copy(graph, node, path, copies, writers)
    outside = [new for node in outside_writers(source) for new in writers.get(node, [copies[node]])]
    return [copies[node] for node in outputs_of(source)], outside


def _copy(
    graph: fx.Graph,
    node: fx.Node,
    path: str,
    copies: dict[fx.Node, Any],
    writers: dict[fx.Node, Any],
) -> fx.Node:
    prefix = path.replace(".", "_")
    name = (
        f"{'layer_' * prefix[:1].isdigit()}{prefix}_{node.name.removeprefix('layer_')}"
        if path
        else node.name
    )
    if node.target is updated:
        tensor, *calls = operands(node)
        causes = [new for old in calls for new in writers.get(old, [copies[old]])]
        made = graph.create_node("call_function", updated, (copies[tensor], *causes), name=name)
        made.meta.update(node.meta)
        return made
    made = copy_node(graph, node, copies, name)
    if node.op == "get_attr":
        made.target, made.meta["constant"] = join(path, str(node.target)), True
        if "source" in node.meta and root_of(node.meta["source"]) == SELF:
            made.meta["source"] = rebased(node.meta["source"], source_of_path(path))
    return made


def _arguments(callee: Routine, call: fx.Node, copies: dict[fx.Node, Any]) -> list[Any]:
    """Match a call's arguments to the callee's inputs, looking into objects built for the call."""

    def opened(node: fx.Node) -> Any:
        if node.target is rebuild:
            return cast(TreeSpec, node.args[0]).unflatten(copies[item] for item in operands(node))
        return copies[node]

    args, kwargs = fx.map_arg((call.args[1:], call.kwargs), opened)
    return flatten_call(callee.signature, callee.takes, args, kwargs)
