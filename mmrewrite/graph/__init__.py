"""Trace a model into graphs that can be searched and edited; rules on captured graphs; marks."""

from typing import TYPE_CHECKING

from mmrewrite.core.lazy import import_on_use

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

import_on_use(globals())  # so that declaring a graph rule doesn't import the tracer
