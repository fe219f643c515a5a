"""Walk a torch program together with its subgraphs."""

from __future__ import annotations

from collections.abc import Container
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import fx


def nodes_of(module: fx.GraphModule, targets: Container[object] | None = None) -> list[fx.Node]:
    """List the calls in a graph and in its branches and loops: all, or those of `targets`."""
    graphs: list[Any] = [each.graph for each in module.modules() if hasattr(each, "graph")]
    calls = (node for graph in graphs for node in graph.nodes if node.op == "call_function")
    return [node for node in calls if targets is None or node.target in targets]
