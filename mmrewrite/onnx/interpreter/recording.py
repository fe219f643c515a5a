"""A builder that writes down a translation's nodes, and needs no ONNX export around it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from mmrewrite.onnx.builder.builder import BASE_OPSET, Builder, dtype_of, rank_of
from mmrewrite.onnx.builder.value import Value

STOCK = "Stock"  # the type of a node that calls one of torch's operators


class Node(NamedTuple):
    op_type: str
    inputs: Sequence[Any]
    outputs: list[Value]
    attributes: dict[str, Any]


class Graph(NamedTuple):
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    nodes: list[Node]

    def all_nodes(self) -> Iterator[Node]:
        """Yield the nodes, with those of branches and loops."""
        for node in self.nodes:
            yield node
            for value in node.attributes.values():
                yield from value.all_nodes() if isinstance(value, Graph) else ()

    def reads(self) -> Iterator[tuple[Node, int, Value]]:
        """Yield each value that a node reads, with the node and its place among the inputs."""
        for node in self.all_nodes():
            for place, given in enumerate(node.inputs):
                yield from ((node, place, x) for x in tree_leaves(given) if isinstance(x, Value))


class Recorder(Builder):
    """A value's `onnx` is a mere key here. `results` are the call's outputs without values."""

    nodes: list[Any]

    def __init__(self, call: Any, results: Sequence[Any]):
        self._root = self.nodes = []
        self._constants = {}
        self.call, self.cfg, self.backend, self.note = call, call.cfg, call.backend, call.note
        self.results, self.opset = list(results), BASE_OPSET

    def fresh(self, dtype: torch.dtype, ndim: int) -> Value:
        return Value(object(), dtype, (None,) * ndim)

    def _add(
        self, op_type: str, inputs: Any, outputs: list[Value], attributes: dict[str, Any], _: int
    ) -> None:
        self.nodes.append(Node(op_type, inputs, outputs, attributes))

    def _graph(self, inputs: Sequence[Value], outputs: list[Value], nodes: list[Any]) -> Any:
        return Graph(inputs, outputs, nodes)

    def stock(self, *args: Any, op: Any = None, **kwargs: Any) -> Any:
        outputs = [self.fresh(dtype_of(like), rank_of(like)) for like in self.results]
        run = functools.partial(_call, op or self.call.op)
        self.nodes.append(Node(STOCK, (args, kwargs), outputs, {"run": run}))
        return outputs if len(outputs) > 1 else outputs[0]


def _call(op: Any, args: Any, kwargs: Any) -> Any:
    """A translation knows nothing of strides, so a view may need a copy."""
    is_view = op in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
    return (torch.reshape if is_view else op)(*args, **kwargs)
