"""Change what a traced module takes and returns."""

from __future__ import annotations

import inspect
import keyword

import torch
from torch import fx

from mmrewrite.graph.effects import ancestors, erase, outputs_of, remove_dead_code
from mmrewrite.graph.errors import GraphError
from mmrewrite.graph.examples import Example, real_values
from mmrewrite.graph.layout import LEAF, TreeSpec, is_tensor
from mmrewrite.graph.module import TracedModule
from mmrewrite.graph.routine import Routine
from mmrewrite.graph.runtime import assume
from mmrewrite.graph.sources import LocalSource
from mmrewrite.graph.tracing.scope import describe

_PLAIN = inspect.Parameter.POSITIONAL_OR_KEYWORD


def add_input(module: TracedModule, example: torch.Tensor, name: str) -> fx.Node:
    routine = module.routine
    takes = _traced_arguments(routine)
    if not is_tensor(example):
        raise GraphError(f"add_input takes an example tensor, not {example!r}.")
    if not name.isidentifier() or keyword.iskeyword(name) or name == "self" or name in takes:
        raise GraphError(f"{name!r} can't name a new input. Those there are: {', '.join(takes)}.")
    node = _placeholder(routine.graph, name)
    describe(node, example)
    node.meta["example"] = Example(example.detach().clone())
    _set_arguments(routine, {**takes, name: LEAF})
    return node


def reset_inputs(module: TracedModule, nodes: list[fx.Node]) -> list[fx.Node]:
    routine, chosen = module.routine, set(nodes)
    graph = routine.graph
    if len(chosen) < len(nodes) or any(node.meta.get("kind") != "tensor" for node in nodes):
        raise GraphError(f"Inputs must be different tensors, not {[node.name for node in nodes]}.")
    needed = ancestors([graph.output_node()], lambda node: node not in chosen)
    for node in routine.inputs():
        if node in needed:
            user = min(needed.intersection(node.users))
            raise GraphError(
                f"The outputs still need the input {node.meta['source']}, by way of {user.name} "
                f"({user.meta.get('location')}). Make one of these two an input as well."
            )
    examples = real_values(module, chosen)
    inputs = [_turn_into_input(node, examples.get(node)) for node in nodes]
    _drop_all_that_needs(graph, set(routine.inputs()) - set(inputs))
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in inputs:
        first.prepend(node)
    remove_dead_code(graph)
    _set_arguments(routine, {node.meta["source"].name: LEAF for node in inputs})
    return inputs


def add_output(module: TracedModule, node: fx.Node) -> None:
    gives, graph = module.routine.gives, module.routine.graph
    items = gives.items if gives.kind is tuple else ((0, gives),)
    module.routine.gives = TreeSpec(tuple, (*items, (len(items), LEAF)))
    graph.output_node().args = ([*outputs_of(graph), node],)
    module.routine.changed()


def reset_outputs(module: TracedModule, spec: TreeSpec, nodes: list[fx.Node]) -> None:
    if not nodes:
        raise GraphError("A graph needs at least one output.")
    graph, last = module.routine.graph, max(nodes)
    graph.output_node().args = (nodes,)
    for node in graph.find_nodes(op="call_function", target=assume):
        if node > last:  # it can only have steered what comes after it
            erase(node)
    module.routine.gives = spec
    module.routine.changed()


def _placeholder(graph: fx.Graph, name: str) -> fx.Node:
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        node = graph.create_node("placeholder", name, name=name)
    node.meta["source"] = LocalSource(name)
    return node


def _turn_into_input(node: fx.Node, example: torch.Tensor | None) -> fx.Node:
    if node.op == "placeholder":
        if not isinstance(node.meta["source"], LocalSource):
            node.meta["source"] = LocalSource(node.name)
        return node
    new = _placeholder(node.graph, node.name)
    new.meta.update({key: node.meta[key] for key in ("kind", "shape", "dtype", "device")})
    new.meta["example"] = Example(example)
    node.replace_all_uses_with(new)
    return new


def _drop_all_that_needs(graph: fx.Graph, gone: set[fx.Node]) -> None:
    for node in graph.nodes:
        if gone.intersection(node.all_input_nodes):
            gone.add(node)
    for node in sorted(gone, reverse=True):
        erase(node)


def _traced_arguments(routine: Routine) -> dict[str, TreeSpec]:
    """The arguments that the trace was given, with `*args` and `**kwargs` spelled out."""
    takes = {}
    for name, spec in routine.takes.items():
        kind = routine.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            takes.update({f"{name}_{index}": part for index, part in spec.items})
        else:
            takes.update(spec.items if kind is inspect.Parameter.VAR_KEYWORD else {name: spec})
    return takes


def _set_arguments(routine: Routine, takes: dict[str, TreeSpec]) -> None:
    routine.signature = inspect.Signature([inspect.Parameter(name, _PLAIN) for name in takes])
    routine.takes = takes
    routine.changed()
