"""Which memory the nodes of a graph under capture write to."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node


def storage_of(value: Any) -> int | None:
    """Identify the memory of a tensor, or of a node's. Views share it."""
    value = value.meta.get("val") if isinstance(value, Node) else value
    if not isinstance(value, torch.Tensor):
        return None
    with torch._C.DisableTorchFunction():
        return value.untyped_storage()._cdata if value.layout is torch.strided else None


def targets(node: Node) -> list[Node]:
    """The arguments that a node writes to."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    names = (argument.name for argument in schema.arguments)
    given = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    leaves = torch.utils._pytree.tree_leaves([given.get(name) for name in written])
    return [item for item in leaves if isinstance(item, Node)]


def lost_write(start: Node, pair: Sequence[Any], returned: Iterable[Any]) -> Node | None:
    """Find a write after `start` to one of two storages, with a read of the other after that.

    In Python the two are one on some path, so the read would see the write. In the graph it won't.
    """
    stale: dict[Any, Node] = {}
    node = start.next
    while node.op != "root":
        if stale and torch.utils._pytree.tree_any(torch.is_tensor, node.meta.get("val")):
            read = (storage_of(argument) for argument in node.all_input_nodes)
            if write := next((stale[storage] for storage in read if storage in stale), None):
                return write
        for storage in map(storage_of, targets(node)):
            if storage in pair:
                stale[pair[storage == pair[0]]] = node
        node = node.next
    return next((stale[storage] for storage in returned if storage in stale), None)
