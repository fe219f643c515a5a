"""Edits to the program that litert-torch is about to lower. It can't run in torch afterwards."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves, tree_map

from mmrewrite.backends.program_int8 import DQ, DQ_CHANNELS, Q, ends_in_q

aten = torch.ops.aten

_NARROWER = {torch.int64: torch.int32, torch.float64: torch.float32}
_SLICES = (aten.slice.Tensor, aten.slice_scatter.default)  # an open end is the greatest int64
_LAYERS = (aten.convolution.default, aten.mm.default)
_KEEP_THE_GRID = (
    aten.view.default, aten.permute.default, aten.unsqueeze.default, aten.squeeze.dims,
    aten.clone.default, aten.max_pool2d_with_indices.default, operator.getitem,
)  # fmt: skip


def narrow_to_32_bits(program: ExportedProgram) -> list[Node]:
    """Retype every int64 and float64. Return the calls that have an integer which doesn't fit.

    The converter narrows too, but only after it has refused what it lacks in 64 bits.
    """
    stored = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    too_wide: list[Node] = []
    for node in program.graph.nodes:
        name = stored.get(node.name) or ""
        store: Any = program.state_dict if name in program.state_dict else program.constants
        if name and (wide := store[name].detach()).dtype in _NARROWER:
            store[name] = wide.to(_NARROWER[wide.dtype])
            if not wide.is_floating_point() and not wide.equal(store[name].long()):
                too_wide += node.users
        numbers = (x for x in tree_leaves((node.args, node.kwargs)) if isinstance(x, int))
        if node.target not in _SLICES and any(not -(2**31) <= x < 2**31 for x in numbers):
            too_wide.append(node)
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _narrowed)
        for key in {"val", "tensor_meta"}.intersection(node.meta):
            node.meta[key] = tree_map(_narrowed, node.meta[key], is_leaf=_has_dtype)
    return too_wide


def _has_dtype(value: object) -> bool:
    return hasattr(value, "dtype")


def _narrowed(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return _NARROWER.get(value, value)
    if getattr(value, "dtype", None) not in _NARROWER:
        return value
    if isinstance(value, torch.Tensor):
        return torch.empty(value.shape, dtype=_NARROWER[value.dtype], device="meta")
    return value._replace(dtype=_NARROWER[value.dtype])


def keep_others_in_float(graph: Graph, barrier: Callable[[Any], Any]) -> None:
    """Put `barrier` between each Q or DQ and what the quantized model computes in float.

    The converter would give that an integer kernel, and round a sigmoid, a constant or a float
    layer's weight on a grid of its own, which the accuracy budget knows nothing of.
    """
    if not any(node.target in (DQ, DQ_CHANNELS) for node in graph.nodes):
        return
    on_grid: set[Node] = set()
    in_kernel: set[Node] = set()  # from an integer operator up to its Q: the bias, a ReLU, views

    def shield(node: Node, source: Node) -> None:
        """Ahead of a transposition, which the converter may cancel against one of its own."""
        while (
            node.target is not Q
            and source.target is aten.permute.default
            and len(source.users) == 1
        ):
            node, source = source, source.all_input_nodes[0]
        with graph.inserting_before(node):
            shielded = graph.call_function(barrier, (source,))
        shielded.meta = dict(source.meta)
        node.replace_input_with(source, shielded)

    for node in list(graph.nodes):
        inputs = node.all_input_nodes
        rounded = [source for source in inputs if source in on_grid]
        if node.target in (DQ, DQ_CHANNELS) or (rounded and _keeps_the_grid(node)):
            on_grid.add(node)
        elif node.target is Q:
            if not rounded and inputs[0] not in in_kernel:
                shield(node, inputs[0])
        elif not in_kernel.isdisjoint(inputs) or _is_integer_operator(node, on_grid):
            in_kernel.add(node)
        elif node.op != "output" and not _has_integer_weight(node):
            weight = inputs[1:2] if node.target in _LAYERS else []
            for source in dict.fromkeys(rounded + weight):
                shield(node, source)


def _keeps_the_grid(node: Node) -> bool:
    pads_with_zero = node.target is aten.constant_pad_nd.default and not any(node.args[2:])
    return pads_with_zero or node.target in _KEEP_THE_GRID


def _is_integer_operator(node: Node, on_grid: set[Node]) -> bool:
    is_sum = node.target is aten.add.Tensor and ends_in_q(node)
    return (is_sum or _has_integer_weight(node)) and on_grid.issuperset(node.args[:2])


def _has_integer_weight(node: Node) -> bool:
    """A product of two activations has none, and a float result."""
    weight: Any = node.args[1] if node.target in _LAYERS else None
    while weight is not None and _keeps_the_grid(weight):
        weight = weight.args[0]
    return weight is not None and weight.target is DQ_CHANNELS
