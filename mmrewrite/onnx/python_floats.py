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
    value.producer().metadata_props[_MARK] = "1"


def skip_roundings(model: ir.Model) -> None:
    graphs = (model.graph, *model.functions.values())
    if not any(_MARK in node.metadata_props for graph in graphs for node in graph.all_nodes()):
        return
    InlinePass()(model)  # a branch or a loop's body is a function, which may be given such a float
    for node in model.graph.all_nodes():
        if node.op_type in ("Cast", "CastLike") and (wide := _unrounded(node.inputs[0])):
            node.replace_input_with(0, wide)


def _unrounded(value: ir.Value) -> ir.Value | None:
    """A translation ends in one `Identity`. Any further one has made a float32 tensor of it."""
    last = value.producer()
    cast = last.inputs[0].producer() if last is not None and last.op_type == "Identity" else None
    return cast.inputs[0] if cast is not None and _MARK in cast.metadata_props else None
