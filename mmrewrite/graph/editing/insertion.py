"""Trace a callable, and splice its graph into another."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from mmrewrite.graph.editing.replacement import place_after
from mmrewrite.graph.effects import outputs_of
from mmrewrite.graph.errors import GraphError
from mmrewrite.graph.examples import DynamicNumber, example_value, real_values, refresh_shapes
from mmrewrite.graph.layout import TreeSpec
from mmrewrite.graph.module import TracedModule, join
from mmrewrite.graph.tracing.tracer import trace
from mmrewrite.torch_compat.tracing import members_of


class _Call(nn.Module):
    def __init__(self, func: Callable[..., Any], spec: TreeSpec):
        super().__init__()
        self.func, self.layout = func, spec

    def forward(self, *leaves: Any) -> Any:
        args, kwargs = self.layout.unflatten(leaves)
        return self.func(*args, **kwargs)


def insert(
    owner: TracedModule, func: Callable[..., Any], spec: TreeSpec, inputs: list[fx.Node]
) -> tuple[TreeSpec, list[fx.Node]]:
    """`inputs` are the leaves of `(args, kwargs)`. Return the result's layout and leaves."""
    if not callable(func):
        raise GraphError(f"insert_function takes a function or a module, not {func!r}.")
    piece = _trace_piece(owner, func, spec, inputs)
    routine, graph = piece.routine, owner.routine.graph
    if not outputs_of(routine.graph):
        raise GraphError(f"{func!r} returns no tensor. An inserted function acts by its result.")
    names = _adopt_members(owner, piece)
    copies = dict(zip(routine.inputs(), inputs, strict=True))
    first = next(iter(graph.nodes))
    place = place_after(inputs or [first]) if inputs or first.op == "placeholder" else first
    with graph.inserting_before(place):
        for node in routine.graph.nodes:
            if node.op == "get_attr":
                head, _, rest = node.target.partition(".")
                node.target = join(names.get(head, head), rest)
            if node.op not in ("placeholder", "output"):
                name = (
                    names["func"] + node.name[4:]
                    if "func" in names and node.name[:4] == "func"
                    else node.name
                )
                copies[node] = copy_node(graph, node, copies, name)
                copies[node].meta["inserted"] = True
    owner.routine.changed()
    return routine.gives, [copies[node] for node in outputs_of(routine.graph)]


def copy_node(graph: fx.Graph, node: fx.Node, copies: dict[fx.Node, Any], name: str) -> fx.Node:
    args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
    made = graph.create_node(node.op, node.target, args, kwargs, name)
    made.meta.update(node.meta)
    return made


def _trace_piece(
    owner: TracedModule, func: Any, spec: TreeSpec, inputs: list[fx.Node]
) -> TracedModule:
    """Trace on made-up values, which are cheap. If they won't do, run the graph for its values."""
    if owner.routine.stale:
        with contextlib.suppress(Exception):
            refresh_shapes(owner)
    call = _Call(func, spec)
    call.training = owner.training

    def attempt(values: dict[fx.Node, Any]) -> TracedModule:
        leaves = [values[node] if node in values else example_value(node) for node in inputs]
        leaves = [
            DynamicNumber(leaf) if isinstance(leaf, (int, float)) else leaf for leaf in leaves
        ]
        return trace(call, leaves, {}, share_weights=True)

    try:
        return attempt({})
    except GraphError:
        return attempt(real_values(owner, inputs))


def _adopt_members(owner: TracedModule, piece: TracedModule) -> dict[str, str]:
    """Move the piece's submodule and constants to `owner`, and return their new names."""
    parameters, buffers, children = members_of(piece)
    names = {}
    for old, member in {**parameters, **buffers, **children}.items():
        count = sum(map(len, members_of(owner)))
        stem = "inserted" if old in children else "_constant"
        while hasattr(owner, f"{stem}{count}"):
            count += 1
        name = names[old] = f"{stem}{count}"
        if old in buffers:
            owner.register_buffer(name, member, persistent=False)
        else:
            setattr(owner, name, member)
    return names
