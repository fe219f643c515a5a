"""Compute at export what depends on weights alone and would otherwise run on every call.

The exporter folds small ONNX nodes, but no Loop, and no operator that it can't translate.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx.builder import Value, constant
from mmrewrite.rewriters.operator_lowering import translate_by
from mmrewrite.torch_compat.overloads import is_pure

# Whatever has one of these words in its name is iterative, or has no exact translation.
_COSTLY = (
    "linalg", "cholesky", "lu_", "solve", "det", "qr", "special_", "gamma", "erfinv", "i0",
    "cumprod", "cummax", "cummin", "logcumsumexp", "sort", "median", "dist", "hist", "fft",
    "window",
)  # fmt: skip
_CHEAP = ("linalg_vector_norm", "linalg_cross", "detach")


def _is_costly(node: Node) -> bool:
    name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    return _rounds_a_weight(node) or (
        any(word in name for word in _COSTLY) and not name.startswith(_CHEAP)
    )


def _rounds_a_weight(node: Node) -> bool:
    """The largest weight is often half way between two steps, so torch must do the rounding."""
    return str(node.target).startswith("quantized_decomposed.quantize_per_")


def weights_of(program: torch.export.ExportedProgram) -> dict[str, torch.Tensor]:
    """Return the tensors that no call changes, by the names of their placeholders."""
    stored = {**program.state_dict, **program.constants}
    changing = set(program.graph_signature.buffers_to_mutate.values())
    specs = program.graph_signature.input_specs
    found = {s.arg.name: stored.get(s.target) for s in specs if s.target not in changing}
    return {name: tensor for name, tensor in found.items() if isinstance(tensor, torch.Tensor)}


@GRAPH_REWRITERS.register_pass("decomposed", ir="onnx", order=900)
def fold_weights(rewriter: GraphRewriter, program: torch.export.ExportedProgram) -> int:
    nodes = list(program.graph.nodes)
    if not any(map(_is_costly, nodes)):
        return 0
    weights = weights_of(program)
    values: dict[Node, Any] = {node: weights[node.name] for node in nodes if node.name in weights}
    fixed = set(values)
    for node in nodes:
        if (
            node.op == "call_function"
            and (is_pure(node.target) or _rounds_a_weight(node))
            and fixed.issuperset(node.all_input_nodes)
        ):
            fixed.add(node)
    wanted = [node for node in nodes if node in fixed and _is_costly(node)]
    needed = set(wanted)
    for node in reversed(nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    with torch.no_grad():
        for node in (node for node in nodes if node in needed and node not in values):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
    for node in wanted:
        results = values[node] if isinstance(values[node], (list, tuple)) else [values[node]]
        translate_by(node, functools.partial(_constants, results))
    return len(wanted)


def _constants(results: Sequence[Any], *_: Any) -> list[Value]:
    return [constant(_as_real(torch.as_tensor(result))) for result in results]


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
