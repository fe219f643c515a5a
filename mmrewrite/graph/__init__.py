"""Trace a model into graphs that can be searched and edited; rules on captured graphs; marks."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmrewrite.graph.errors import GraphError
    from mmrewrite.graph.graph import Graph
    from mmrewrite.graph.marks import mark
    from mmrewrite.graph.module import TracedModule
    from mmrewrite.graph.nodes import CallFunction, CallMethod, Constant, Expr, GetAttr, Node
    from mmrewrite.graph.registry import GRAPH_REWRITERS
    from mmrewrite.graph.sources import (
        AttrSource,
        ConstantSource,
        GetItemSource,
        GlobalSource,
        LocalSource,
        Source,
        is_from_local_source,
    )
    from mmrewrite.graph.tracing.tracer import trace_module

__all__ = [
    "GRAPH_REWRITERS",
    "AttrSource",
    "CallFunction",
    "CallMethod",
    "Constant",
    "ConstantSource",
    "Expr",
    "GetAttr",
    "GetItemSource",
    "GlobalSource",
    "Graph",
    "GraphError",
    "LocalSource",
    "Node",
    "Source",
    "TracedModule",
    "is_from_local_source",
    "mark",
    "trace_module",
]

# Each name loads on first use, so that declaring a graph rule doesn't import the tracer.
_HOMES = {
    "AttrSource": "sources",
    "CallFunction": "nodes",
    "CallMethod": "nodes",
    "Constant": "nodes",
    "ConstantSource": "sources",
    "Expr": "nodes",
    "GRAPH_REWRITERS": "registry",
    "GetAttr": "nodes",
    "GetItemSource": "sources",
    "GlobalSource": "sources",
    "Graph": "graph",
    "GraphError": "errors",
    "LocalSource": "sources",
    "Node": "nodes",
    "Source": "sources",
    "TracedModule": "module",
    "is_from_local_source": "sources",
    "mark": "marks",
    "trace_module": "tracing.tracer",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
