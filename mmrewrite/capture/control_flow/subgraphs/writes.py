"""Which memory the nodes of a graph under capture write to."""

from __future__ import annotations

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
