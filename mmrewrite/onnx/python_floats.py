"""cast(float32(x)) -> cast(x), where x is a Python float.

The exporter gives every Python float the type float32, and its translations rely on that. So a
float64 is rounded as it leaves a translation, and the rounding is skipped for whoever casts it on.
"""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

_MARK = "mmrewrite.python_float"


def mark_rounding(value: ir.Value) -> None:
    """Record that `value`, the result of a `Cast`, stands for the float64 that it was cast from."""
    cast = value.producer()
    assert cast is not None
    cast.metadata_props[_MARK] = "1"


def skip_roundings(model: ir.Model) -> None:
    """Have each cast of a rounded Python float read the float64 instead, in place."""
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    if not any(_MARK in node.metadata_props for graph in graphs for node in graph.all_nodes()):
        return
    InlinePass()(model)  # a branch or a loop's body is a function, which may be given such a float
    for node in model.graph.all_nodes():
        if node.op_type in ("Cast", "CastLike") and (wide := _unrounded(node.inputs[0])):
            node.replace_input_with(0, wide)


def _unrounded(value: ir.Value | None) -> ir.Value | None:
    """A translation ends in one `Identity`. Any further one has made a float32 tensor of it."""
    last = value.producer() if value else None
    rounded = last.inputs[0] if last and last.op_type == "Identity" else None
    cast = rounded.producer() if rounded else None
    return cast.inputs[0] if cast and _MARK in cast.metadata_props else None
