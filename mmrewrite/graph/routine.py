"""One traced `forward`: an fx graph, the arguments that it takes, and the result that it gives."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from mmrewrite.graph.codegen import Code, Watching
from mmrewrite.graph.errors import GraphError
from mmrewrite.graph.layout import TreeSpec, same_value
from mmrewrite.graph.naming import dotted_name
from mmrewrite.graph.sources import LocalSource

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Slot:
    """A node in a saved graph, by position."""

    index: int


class Routine:
    """The leaves of `takes`, in order, are the graph's inputs, and those of `gives` its outputs.

    A `nested` routine is called from another graph, which relies on its inputs and outputs.
    Shapes are `stale` after an edit that changed one.
    """

    def __init__(
        self,
        graph: fx.Graph,
        signature: inspect.Signature,
        takes: dict[str, TreeSpec],
        gives: TreeSpec,
        nested: bool = False,
    ):
        self.graph, self.signature, self.takes, self.gives = graph, signature, takes, gives
        self.nested, self.stale = nested, False
        self.watching: Watching = ()
        self.changed()

    def changed(self) -> None:
        """Forget the generated code, which is written again on the next call."""
        self._function: Callable[..., Any] | None = None
        self._entry: Callable[..., Any] | None = None

    def function(self) -> Callable[..., Any]:
        if self._function is None:
            self._function = Code(self.graph, self.watching).function()
        return self._function

    def entry(self) -> Callable[..., Any]:
        """Return the method that has the original `forward`'s signature."""
        if self._entry is None:
            function, gives = self.function(), self.gives
            limits = [(node.meta["source"], node.meta.get("fixed")) for node in self.inputs()]

            def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                inputs = flatten_call(self.signature, self.takes, args, kwargs)
                for (source, fixed), value in zip(limits, inputs, strict=True):
                    if fixed:
                        _check_input(source, fixed, value)
                return gives.unflatten(function(module, *inputs))

            first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
            parameters = [first, *self.signature.parameters.values()]
            vars(forward)["__signature__"] = inspect.Signature(parameters)
            self._entry = forward
        return self._entry

    def inputs(self) -> list[fx.Node]:
        return list(self.graph.find_nodes(op="placeholder"))

    def __getstate__(self) -> dict[str, Any]:
        """Save the nodes as a flat list, as pickle would recurse through fx's linked one."""
        slots: dict[fx.Node, Any] = {
            node: Slot(index) for index, node in enumerate(self.graph.nodes)
        }
        nodes = [
            (
                node.op,
                node.name,
                (dotted_name(node.target) if node.op == "call_function" else None) or node.target,
                *fx.map_arg((node.args, node.kwargs), slots.__getitem__),
                node.meta,
            )
            for node in slots
        ]
        interface = (self.signature, self.takes, self.gives, self.nested)
        return {
            "version": FORMAT_VERSION,
            "nodes": nodes,
            "interface": interface,
            "stale": self.stale,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > FORMAT_VERSION:
            raise GraphError(
                "This traced module was saved by a newer mmrewrite. Upgrade to load it."
            )
        graph = fx.Graph()
        nodes: list[fx.Node] = []
        for op, name, target, args, kwargs, meta in state["nodes"]:
            if op == "call_function" and isinstance(target, str):
                target = pkgutil.resolve_name(target)
            args, kwargs = fx.node.map_aggregate(
                (args, kwargs), lambda item: nodes[item.index] if isinstance(item, Slot) else item
            )
            nodes.append(graph.create_node(op, target, args, kwargs, name))
            nodes[-1].meta.update(meta)
        Routine.__init__(self, graph, *state["interface"])
        self.stale = state["stale"]


def flatten_call(
    signature: inspect.Signature, takes: dict[str, TreeSpec], args: Any, kwargs: Any
) -> list[Any]:
    """Return a call's leaves. What wasn't a leaf in the trace must be as it was then."""
    given = signature.bind(*args, **kwargs).arguments
    leaves = []
    for name, parameter in signature.parameters.items():
        empty: dict[Any, Any] = {parameter.VAR_POSITIONAL: (), parameter.VAR_KEYWORD: {}}
        default = empty.get(parameter.kind, parameter.default)
        value = given.get(name, default)
        if name in takes:
            if takes[name].is_leaf and value is None:
                raise GraphError(f"{name} was given when this module was traced, so it is needed.")
            leaves += takes[name].flatten(value, LocalSource(name))
        elif not same_value(value, default):
            TreeSpec(value=default).flatten(value, LocalSource(name))
    return leaves


def _check_input(source: Any, fixed: dict[str, tuple[Any, str]], value: Any) -> None:
    """`fixed` maps `ndim` and `dtype` to the example's, if the model read them, and says where."""
    for name, (expected, where) in fixed.items():
        if isinstance(value, torch.Tensor) and getattr(value, name) != expected:
            raise GraphError(
                f"{source}.{name} is {getattr(value, name)}, and was {expected} when this module "
                f"was traced. That is fixed, as {where} depends on it. Trace the model again."
            )
