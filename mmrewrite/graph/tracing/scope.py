"""The graph of one module call while it is being recorded, and the node of each value in it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from mmrewrite.graph.effects import erase, operands
from mmrewrite.graph.layout import LEAF, Leaves, TreeSpec, identity_of, is_tensor
from mmrewrite.graph.runtime import pick, updated
from mmrewrite.graph.tracing.symbols import is_symbol, plain
from mmrewrite.torch_compat.tracing import storage_of


class _Entry(NamedTuple):
    value: Any  # held so that its id stays its own
    node: fx.Node
    since: int


class Scope:
    """`surroundings` gives the `location` and `context` of the operation under way."""

    def __init__(
        self,
        module: nn.Module,
        path: str,
        parent: Scope | None,
        surroundings: Callable[[], dict[str, Any]],
    ):
        self.module, self.path, self.parent, self.surroundings = module, path, parent, surroundings
        self.graph = fx.Graph()
        self.entries: dict[int, _Entry] = {}
        self.values: dict[fx.Node, Any] = {}
        self.calculated: dict[Any, Any] = {}  # what is known of sizes, so as to ask only once
        self._last_write: dict[int | None, tuple[int, fx.Node]] = {}
        self._writes = 0

    def lineage(self) -> list[Scope]:
        """This scope and those that it was called from, innermost first."""
        return [self, *(self.parent.lineage() if self.parent else ())]

    def emit(
        self, op: str, target: Any, args: Any = (), kwargs: Any = None, *, name: str, **meta: Any
    ) -> fx.Node:
        name = name.strip("_") or "value"
        node = self.graph.create_node(
            op, target, tuple(args), kwargs, "self_" if name == "self" else name
        )
        node.meta.update(self.surroundings(), **meta)
        return node

    def bind(self, value: Any, node: fx.Node) -> fx.Node:
        self.entries[id(value)] = _Entry(value, node, self._writes)
        self.values[node] = value
        describe(node, value)
        return node

    def node_of(self, value: Any) -> fx.Node | None:
        """Return the node for a value as it is now, after any writes to its memory."""
        entry = self.entries.get(id(value))
        if entry is None:
            return None
        if self._writes > entry.since and is_tensor(value):
            when, writer = self._last_write.get(storage_of(value), (0, None))
            if when > entry.since:
                args, name = (entry.node, writer), f"{entry.node.name.split('_updated')[0]}_updated"
                return self.bind(value, self.emit("call_function", updated, args, name=name))
        return entry.node

    def note_writes(self, call: fx.Node, tensors: list[torch.Tensor]) -> None:
        self._writes += 1
        self._last_write.update({storage_of(item): (self._writes, call) for item in tensors})
        ids = {id(item) for item in tensors}
        positions = [i for i, node in enumerate(operands(call)) if id(self.values.get(node)) in ids]
        call.meta["writes"] = tuple(positions)
        if len(positions) < len(ids):  # one is inside an object, where we don't follow it
            call.meta["effect"] = True

    def bind_results(self, call: fx.Node, spec: TreeSpec, leaves: Leaves) -> None:
        memories: dict[int | None, int] = {}
        for position, node in enumerate(operands(call)):
            if is_tensor(value := self.values.get(node)):
                memories.setdefault(storage_of(value), position)
        if spec is not LEAF:
            call.meta["kind"] = "group" if spec.kind else "nothing"
        fresh: dict[int | None, int] = {}
        for index, (source, value) in enumerate(leaves):
            node, name = call, f"{call.name}_{index}"
            if spec is not LEAF:
                node = self.emit("call_function", pick, (call, source), name=name)
            if is_tensor(value):
                memory = storage_of(value)
                node.meta["view_of"] = memories.get(memory)
                node.meta["sibling"] = fresh.setdefault(memory, index)
            self.bind(value, node)

    def close(self, outputs: list[fx.Node]) -> None:
        """Add the output, and drop the sizes and attributes that were read and never used."""
        self.graph.output(outputs)
        for node in reversed(self.graph.nodes):
            if not node.users and node.meta.pop("optional", False):
                erase(node)

    def fingerprint(self) -> list[Any]:
        """Something that is equal for two calls that one graph can serve."""
        places = {node: index for index, node in enumerate(self.graph.nodes)}

        def token(item: Any) -> Any:
            if isinstance(item, fx.Node):
                return places[item]
            if isinstance(item, TreeSpec):
                return item.key()
            return str(item) if type(item).__name__.endswith("Source") else (identity_of(item),)

        return [
            (
                node.target,
                fx.node.map_aggregate((node.args, node.kwargs), token),
                *(node.meta.get(key) for key in ("context", "writes", "length")),
            )
            for node in places
        ]


def describe(node: fx.Node, value: Any) -> None:
    """Note the kind of a node's value, and enough of it to make an example of it."""
    if is_tensor(value):
        shape = tuple(value.shape)
        node.meta.update(kind="tensor", shape=shape, dtype=value.dtype, device=value.device)
    elif is_symbol(value) or isinstance(value, (int, float, torch.device)):
        node.meta.update(kind="value", value=plain(value))
