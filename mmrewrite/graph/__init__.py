"""Trace a model into graphs that can be searched and edited; rules on captured graphs; marks."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmrewrite.graph.marks import mark
    from mmrewrite.graph.registry import GRAPH_REWRITERS

__all__ = [
    "GRAPH_REWRITERS",
    "mark",
]

# Each name loads on first use, so that declaring a graph rule doesn't import the tracer.
_HOMES = {
    "GRAPH_REWRITERS": "registry",
    "mark": "marks",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
