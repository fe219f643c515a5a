"""Trace a fragment of torch code to the operators that `torch.export` would record for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx.experimental.proxy_tensor import make_fx


def trace_to_aten(function: Callable[..., Any], values: Sequence[Any]) -> fx.GraphModule:
    """Trace on real tensors, or on the fake ones of a program, whose sizes stay symbolic."""
    mode = detect_fake_mode(values)
    with mode or contextlib.nullcontext():
        # Inputs are told apart by identity, and one value may fill two of them.
        distinct = [value.detach() if hasattr(value, "detach") else value for value in values]
        traced = make_fx(lambda *args: function(*args), pre_dispatch=True)(*distinct)
    traced.graph.eliminate_dead_code()
    return traced


def fake_mode_of(program: ExportedProgram) -> FakeTensorMode:
    """Return the mode in which the values of a program's nodes are made."""
    return (
        detect_fake_mode([node.meta.get("val") for node in program.graph.nodes]) or FakeTensorMode()
    )


def with_parts(
    program: ExportedProgram, signature: ExportGraphSignature, constants: dict[str, Any]
) -> ExportedProgram:
    """Return a program of the same graph, with another signature and other constants."""
    return program._update(program.graph_module, signature, constants=constants)


def is_in_place(node: fx.Node) -> bool:
    """Whether a node writes to an argument."""
    schema = getattr(node.target, "_schema", None)
    return schema is not None and bool(schema.is_mutable)


def is_view(node: fx.Node) -> bool:
    """Whether a node's result may share memory with an argument."""
    schema = getattr(node.target, "_schema", None)
    return schema is not None and any(result.alias_info for result in schema.returns)
