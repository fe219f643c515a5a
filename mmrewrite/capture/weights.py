"""The tensors that a model holds, as `torch.export` needs them."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from mmrewrite.capture.control_flow.runtime.session import SESSION
from mmrewrite.capture.control_flow.subgraphs.aliases import written_by
from mmrewrite.capture.sizes.derived_sizes import untraced
from mmrewrite.torch_compat.fake_kernels import is_fake, is_tracing_model, node_of, traced_attribute
from mmrewrite.torch_compat.operators import may_return_its_argument
from mmrewrite.torch_compat.overloads import is_pure
from mmrewrite.torch_compat.tracing import members_of

aten = torch.ops.aten
_REAL: ContextVar[dict[Node, torch.Tensor] | None] = ContextVar("mmrewrite_weights", default=None)


def weights_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return a model's parameters and buffers, by name."""
    return dict([*model.named_parameters(), *model.named_buffers()])


@contextlib.contextmanager
def without_empty_weights(model: nn.Module) -> Iterator[None]:
    """Hide the weights of the lazy layers that no call has reached, which can't be traced."""
    tables = [table for layer in model.modules() for table in members_of(layer)[:2]]
    empty = [(table, n, t) for table in tables for n, t in table.items() if nn.parameter.is_lazy(t)]
    with contextlib.ExitStack() as undo:
        for table, name, tensor in empty:
            undo.callback(table.update, {name: tensor})
            table[name] = None
        yield


@contextlib.contextmanager
def knowing_weights(
    model: nn.Module, real: dict[str, torch.Tensor], are_constant: bool
) -> Iterator[None]:
    """While `model` is traced, tie its fake weights to the `real` ones.

    They get their attributes, such as `weight.mask`, and if constant, values for `fixed_value`.
    """
    fakes = {n: each for n, each in weights_of(model).items() if n in real and is_fake(each)}
    for name, fake in fakes.items():
        vars(fake).update(vars(real[name]) | vars(fake))
    known = {node: real[name] for name, fake in fakes.items() if (node := node_of(fake))}
    token = _REAL.set(known if are_constant and is_tracing_model() else None)
    try:
        yield
    finally:
        _REAL.reset(token)


def fixed_value(tensor: torch.Tensor) -> torch.Tensor | None:
    """Compute a traced tensor that follows from weights and constants alone, or return None.

    Nothing is fixed inside a branch or loop, where a later step may write to it.
    """
    real, session = _REAL.get(), SESSION.get()
    if real is None or (session and session.recording.depth) or not (last := node_of(tensor)):
        return None
    values: dict[Node, Any] = {}
    steps, pending = set[Node](), [last]
    while pending:
        node = pending.pop()
        if node in real or node.op == "get_attr":
            values[node] = real[node] if node in real else traced_attribute(node)
        elif not is_pure(node.target) or "empty" in str(node.target):
            return None
        elif node not in steps:
            steps.add(node)
            pending += node.all_input_nodes
    if all(map(_is_literal, values)) or not _written(last.graph).isdisjoint([*values, *steps]):
        return None
    with untraced(), torch.no_grad():
        for node in sorted(steps):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return values[last].detach().clone()  # type: ignore[no-any-return]


def _is_literal(node: Node) -> bool:
    """A loop that counts in `torch.tensor([0])` is to stay a loop."""
    return any(user.target is aten.lift_fresh_copy.default for user in node.users)


def write_to_copies(program: ExportedProgram) -> None:
    """Have each call copy the weights that it changes in place, since a file's are constant."""
    graph, inputs = program.graph, program.graph_signature.user_inputs
    weights = sorted(n for n in _written(graph) if n.op == "placeholder" and n.name not in inputs)
    for weight in weights:
        users = sorted(weight.users)
        with graph.inserting_before(users[0]):
            copy = graph.call_function(aten.clone.default, (weight,))
        copy.meta = users[0].meta | {"val": weight.meta["val"]}
        for user in users:
            user.replace_input_with(weight, copy)
    if weights:
        program.graph_module.recompile()


def _written(graph: torch.fx.Graph) -> set[Node]:
    return {_root(target) for node in graph.nodes for target in written_by(node)}


def _root(node: Node) -> Node:
    """Return the node whose memory this one's result may share."""
    while node.target is operator.getitem or may_return_its_argument(node.target):
        node = node.all_input_nodes[0]
    return node
