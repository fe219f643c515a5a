"""The graph of a traced module, to search and to edit."""

from __future__ import annotations

import contextlib
import fnmatch
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from mmrewrite.core.targets import label_of
from mmrewrite.errors import did_you_mean, summarize
from mmrewrite.graph.codegen import Code
from mmrewrite.graph.editing import interface
from mmrewrite.graph.editing.insertion import insert
from mmrewrite.graph.editing.replacement import replace
from mmrewrite.graph.effects import (
    first_operand,
    is_part,
    outputs_of,
    outside_writers,
    remove_dead_code,
)
from mmrewrite.graph.errors import GraphError
from mmrewrite.graph.examples import observing, refresh_shapes, routines_of
from mmrewrite.graph.layout import flatten_tree, is_tensor
from mmrewrite.graph.module import TracedModule, callee_of, class_names, join
from mmrewrite.graph.naming import plain_method
from mmrewrite.graph.nodes import CallFunction, CallMethod, Expr, Node, expr_for
from mmrewrite.graph.query import Query
from mmrewrite.graph.routine import Routine


class Graph:
    """The graph of `owner`, a `TracedModule`, to search and to edit.

    `inputs` and `outputs` are lists of nodes, and `fx` is the `torch.fx.Graph` behind the view.
    Searches go through the graphs of submodules too, unless `recursive=False`. What they find can
    be edited from here, but one edit can't join the nodes of two graphs. A refused edit raises
    `GraphError` and changes nothing.
    """

    def __init__(self, owner: TracedModule):
        self.owner = owner

    @property
    def fx(self) -> torch.fx.Graph:
        return self.owner.routine.graph

    @property
    def inputs(self) -> list[Node]:
        return [Node(self.owner, node) for node in self.owner.routine.inputs()]

    @property
    def outputs(self) -> list[Node]:
        return [Node(self.owner, node) for node in outputs_of(self.fx)]

    def exprs(self) -> list[Expr]:
        """List this graph's operations in order."""
        return [expr_for(self.owner, node) for node in self.fx.nodes if _is_operation(node)]

    _exprs = property(exprs)

    def get_function_by_type(
        self, func: Callable[..., Any], recursive: bool = True
    ) -> Query[CallFunction]:
        """Find the calls of a function, such as `torch.cat`."""
        found = (
            CallFunction(owner, node)
            for _, owner, node in self._walk(recursive)
            if node.op == "call_function" and node.target == func and _is_operation(node)
        )
        hint = " A layer's call is found by get_module_by_type, and x.add(y) by get_method_by_type."
        return Query(found, f"call of {getattr(func, '__name__', func)}", lambda: hint)

    def get_method_by_type(
        self, method: str | Callable[..., Any], recursive: bool = True
    ) -> Query[CallMethod]:
        """Find calls of a tensor method. An operator is its method: `+` is `add`."""
        name = plain_method(method if isinstance(method, str) else method.__name__)
        calls = self._method_calls(recursive)
        found = (call for call in calls if plain_method(call.method) == name)
        return Query(
            found,
            f"call of the method {name}",
            lambda: did_you_mean(name, {c.method for c in calls}),
        )

    def get_module_by_type(
        self, kind: type[nn.Module] | tuple[type[nn.Module], ...], recursive: bool = True
    ) -> Query[CallMethod]:
        """Find the calls of submodules that are, or were traced from, instances of `kind`."""
        names = {label_of(item) for item in (kind if isinstance(kind, tuple) else (kind,))}
        found = (
            call
            for call in self._method_calls(recursive)
            if (module := call.module) is not None
            and (isinstance(module, kind) or names.intersection(class_names(module)))
        )
        return Query(found, f"call of a {' or '.join(sorted(names))}")

    def get_node_by_name(self, pattern: str, recursive: bool = True) -> Query[Node]:
        """Find values by name or glob. One in a submodule is also named `layer1.0.conv1_out`."""
        named = [
            (join(path, node.name), Node(owner, node))
            for path, owner, node in self._walk(recursive)
            if node.op != "output" and node.meta.get("kind") not in ("group", "nothing")
        ]
        found = (
            node
            for name, node in named
            if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(node.name, pattern)
        )
        return Query(found, f"node named {pattern!r}", lambda: did_you_mean(pattern, dict(named)))

    def _method_calls(self, recursive: bool) -> list[CallMethod]:
        walk = self._walk(recursive)
        return [CallMethod(owner, node) for _, owner, node in walk if node.op == "call_method"]

    def _walk(self, recursive: bool) -> Iterator[tuple[str, TracedModule, torch.fx.Node]]:
        seen: set[TracedModule] = set()

        def visit(
            path: str, owner: TracedModule
        ) -> Iterator[tuple[str, TracedModule, torch.fx.Node]]:
            seen.add(owner)
            for node in owner.routine.graph.nodes:
                callee = callee_of(owner, node) if recursive else None
                if callee is not None and callee not in seen:
                    yield from visit(join(path, str(first_operand(node).target)), callee)
                yield path, owner, node

        return visit("", self.owner)

    def insert_function(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Trace `func(*args, **kwargs)` into the graph, just after the last node that it is given.

        Return its result with a new node for each tensor. Nothing uses these until `replace_node`
        or `add_output` says so. A module becomes a submodule that shares its weights.
        """
        spec, leaves = flatten_tree(
            (args, kwargs), is_leaf=lambda item: isinstance(item, (Node, Expr))
        )
        graph = self._graph_of(leaves[0][1]) if leaves else self
        gives, nodes = insert(graph.owner, func, spec, [graph._own(leaf) for _, leaf in leaves])
        return gives.unflatten(Node(graph.owner, node) for node in nodes)

    def replace_node(self, replacements: Mapping[Node, Node]) -> None:
        """Make the users of each old node read its new one, unless they compute that new one."""
        if not isinstance(replacements, Mapping):
            raise GraphError(f"replace_node takes a dict {{old: new}}, not {replacements!r}.")
        pairs: dict[Routine, dict[torch.fx.Node, torch.fx.Node]] = defaultdict(dict)
        for old, new in replacements.items():
            graph = self._graph_of(old)
            pairs[graph.owner.routine][graph._own(old)] = graph._own(new)
        replace(pairs)

    def add_input(self, example: torch.Tensor, name: str = "input") -> Node:
        """Add a last argument to `forward`, and return its node."""
        return Node(self.owner, interface.add_input(self._outermost(), example, name))

    def reset_inputs(self, *nodes: Node) -> list[Node]:
        """Make these the only arguments of `forward`, and return them. Any node can be one."""
        given = flatten_tree(nodes, is_leaf=_is_not_container)[1]
        chosen = interface.reset_inputs(self._outermost(), [self._own(node) for _, node in given])
        return [Node(self.owner, node) for node in chosen]

    def add_output(self, node: Node) -> None:
        """Return `node` too: after the items of a tuple, or else as `(result, node)`."""
        interface.add_output(self._outermost(), self._own(node))

    def reset_outputs(self, outputs: Any) -> None:
        """Return `outputs` instead: a node, or nodes in tuples, lists and dicts."""
        spec, leaves = flatten_tree(outputs, is_leaf=_is_not_container)
        interface.reset_outputs(self._outermost(), spec, [self._own(node) for _, node in leaves])

    def compile(self) -> None:
        """Drop dead code, here and in submodules, and bring shapes up to date."""
        _drop_dead_code(self.owner, {})
        if any(routine.stale for routine in routines_of(self.owner)):
            try:
                refresh_shapes(self.owner)
            except Exception as error:
                message = f"The edited graph fails on its example ({summarize(error)})."
                warnings.warn(f"{message} Later nodes keep their old shapes.", stacklevel=2)

    @contextlib.contextmanager
    def watch(self, *nodes: Node) -> Iterator[dict[Node, Any]]:
        """Yield a dict that gets a copy of each node's latest value while the module is called."""
        values: dict[Node, Any] = {}
        watched: dict[Routine, Any] = {}
        views = {}
        for given in nodes:
            node = self._graph_of(given)._own(given)
            views[node] = given
            watched.setdefault(given.owner.routine, set()).add(node)

        def observe(node: torch.fx.Node, value: Any) -> None:
            values[views[node]] = value.detach().clone() if is_tensor(value) else value

        with observing(watched, observe):
            yield values

    def _graph_of(self, node: Any) -> Graph:
        """Return the graph of the submodule that `node` is in, or else this one."""
        is_inside = isinstance(node, (Node, Expr)) and node.owner in self.owner.modules()
        return Graph(node.owner) if is_inside and isinstance(node.owner, TracedModule) else self

    def _own(self, node: Any) -> torch.fx.Node:
        """Return the fx node behind a node of this graph, or behind an operation's only output."""
        if isinstance(node, Expr) and not node.fx.meta.get("erased") and len(node.outputs) == 1:
            node = node.outputs[0]
        if not isinstance(node, (Node, Expr)):
            raise GraphError(f"Expected a node of the graph, not {node!r}.")
        if node.fx.graph is not self.fx:
            raise GraphError(
                f"The node {node.name} ({node.location}) is in another graph than the one being "
                "edited. If that is a submodule's, flatten() the module and search the result."
            )
        if node.fx.meta.get("erased"):
            raise GraphError(f"The node {node.name} was dropped as dead code. Make it again.")
        if isinstance(node, Expr):
            raise GraphError(
                f"{node.name} has {len(node.outputs)} results. Give one of its outputs."
            )
        return node.fx

    def _outermost(self) -> TracedModule:
        if self.owner.routine.nested:
            raise GraphError(
                "Another graph calls this one, and relies on its inputs and outputs. "
                "Call flatten() on this module or the outermost one, and edit the result."
            )
        return self.owner

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and other.fx is self.fx

    def __hash__(self) -> int:
        return hash(self.fx)

    def __repr__(self) -> str:
        return Code(self.fx).text()


def _is_operation(node: torch.fx.Node) -> bool:
    return node.op not in ("placeholder", "output") and not is_part(node)


def _is_not_container(value: Any) -> bool:
    return not isinstance(value, (tuple, list, dict))


def _drop_dead_code(module: TracedModule, has_effects: dict[TracedModule, bool]) -> bool:
    """Return whether calling the module changes an input or some state."""
    if module not in has_effects:
        graph = module.routine.graph
        calls = [(node, callee_of(module, node)) for node in graph.nodes]
        needed = [node for node, callee in calls if callee and _drop_dead_code(callee, has_effects)]
        remove_dead_code(graph, needed)
        module.routine.changed()
        has_effects[module] = bool(needed or outside_writers(graph, inputs_too=False))
    return has_effects[module]
