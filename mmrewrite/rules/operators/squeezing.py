"""`squeeze` of a dynamic axis, which goes only where its size is 1.

A capture has one rank for each tensor, so it keeps the axis. Broadcasting and reshaping don't tell
the difference, but an output does, and there the file drops the axis as it runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from mmrewrite.capture.sizes.derived_sizes import example_of
from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.builder import Builder, Value, cat, constant
from mmrewrite.rules.operators.common import aten, capture, known, static, translation
from mmrewrite.torch_compat.export_program import assume
from mmrewrite.torch_compat.fake_kernels import is_fake

Expr = Any  # a size, or its formula

_SQUEEZES = (aten.squeeze, aten.squeeze_)
_SHAPED_ANEW = (
    aten.view, aten.reshape, aten.flatten, aten.ravel, aten.atleast_1d, aten.atleast_2d,
    aten.expand, aten.repeat, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty,
)  # fmt: skip


def _formula(size: Any) -> Expr:
    return size if static(size) else size.node.expr


def _axes(ndim: int, dim: int | Sequence[int] | None = None) -> list[int]:
    named = range(ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return [axis % ndim for axis in named] if ndim else []


@capture("torch.squeeze torch.Tensor.squeeze")
def squeeze_as_in_the_example(origin: Any, input: torch.Tensor, *args: Any, **named: Any) -> Any:
    """A computed size that is 1 in the example may always be, though torch can't prove it."""
    axes = _axes(input.ndim, args if len(args) > 1 else next(iter((*args, *named.values())), None))
    sizes = {axis: input.shape[axis] for axis in axes} if is_fake(input) else {}
    ones = [axis for axis, size in sizes.items() if _is_computed_one(size)]
    if not ones:
        return NotImplemented
    for axis in ones:
        assume(sizes[axis] == 1)
    return origin(input.view([1 if k in ones else n for k, n in enumerate(input.shape)]), axes)


def _is_computed_one(size: Any) -> bool:
    return not static(size) and not _formula(size).is_Atom and example_of(size) == 1


@torch.library.custom_op("mmrewrite::drop_ones", mutates_args=())
def _drop_ones(input: torch.Tensor, axes: list[int]) -> torch.Tensor:
    """Marks the axes of an output that are squeezed. In PyTorch, `squeeze` has done so already."""
    return input.clone()


_drop_ones.register_fake(lambda x, axes: torch.empty_like(x))


@GRAPH_REWRITERS.register_pass("program", "onnxruntime", order=900)
def squeezed_outputs(rewriter: GraphRewriter, program: torch.export.ExportedProgram) -> int:
    """Follow each size that a `squeeze` kept to the outputs."""
    graph, squeezed = program.graph, dict[Node, set[Expr]]()
    if not any(_packet(node) in _SQUEEZES for node in graph.nodes):
        return 0
    for node in graph.nodes:
        squeezed[node] = _squeezed_sizes(node, squeezed)
    output = graph.output_node()
    found = [node for node in output.all_input_nodes if squeezed[node]]
    for node in found:
        axes = [axis for axis, size in enumerate(_sizes(node)) if size in squeezed[node]]
        with graph.inserting_before(output):
            marked = graph.call_function(torch.ops.mmrewrite.drop_ones.default, (node, axes))
        marked.meta = {key: value for key, value in node.meta.items() if "unbacked" not in key}
        output.replace_input_with(node, marked)
        for spec in program.graph_signature.output_specs:
            if spec.arg.name == node.name:
                spec.arg.name = marked.name
    program.graph_module.recompile()
    return len(found)


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _sizes(node: Node) -> list[Expr]:
    """The sizes of a node's tensor, or of all the tensors in its list."""
    value = node.meta.get("val")
    tensors = filter(torch.is_tensor, value if isinstance(value, (list, tuple)) else [value])
    return [_formula(size) for tensor in tensors for size in tensor.shape]


def _squeezed_sizes(node: Node, squeezed: dict[Node, set[Expr]]) -> set[Expr]:
    """A size stays squeezed until the model gives a shape, or an operand has it as a real axis."""
    given = node.all_input_nodes
    found: set[Expr] = set().union(*(squeezed[source] for source in given))
    if _packet(node) in _SQUEEZES:
        shape = given[0].meta["val"].shape
        kept = (shape[axis] for axis in _axes(len(shape), *node.args[1:], **node.kwargs))  # type: ignore[arg-type]
        return found | {
            _formula(size) for size in kept if not static(size) and not known(size != 1)
        }
    if not found or _packet(node) in _SHAPED_ANEW:
        return set()
    real = {size for source in given for size in _sizes(source) if size not in squeezed[source]}
    return found.intersection(_sizes(node)) - real


@translation("mmrewrite::drop_ones")
def squeeze_where_one(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    """Stock's `squeeze()` of all axes acts as the file runs, so `x` may have lost them already.

    A spare axis keeps the list from being empty, which would mean all axes.
    """
    shape = cat([g.op("Shape", x, dtype=torch.int64, ndim=1), constant([-1] * x.ndim)])
    goes = (shape.take(0, axes) == 1) & (shape.take(0, x.ndim - 1) >= 0)
    spare = constant([-1])
    chosen = cat([g.op("Compress", constant(axes), goes), spare])
    squeezed: Value = g.op("Squeeze", g.op("Unsqueeze", x, spare), chosen)
    return squeezed


@GRAPH_REWRITERS.register_pass("onnx", "onnxruntime", order=999)
def outputs_of_varying_rank(rewriter: GraphRewriter, model: ir.Model) -> int:
    """Take the capture's shapes off what follows such a squeeze, as the runtime relies on them."""
    squeezes = [node for node in model.graph if node.op_type == "Squeeze"]
    last = [node for node in squeezes if _is_compressed(node.inputs[-1])]
    if not last:
        return 0
    varying = {node.outputs[0] for node in squeezes if node in last or _takes_any_axis(node)}
    for node in model.graph:
        if node.op_type != "Reshape" and not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    for value in varying:
        value.shape = None
    return len(last)


def _takes_any_axis(squeeze: ir.Node) -> bool:
    shape = squeeze.inputs[0].shape if squeeze.inputs[0] else None
    return len(squeeze.inputs) == 1 and not (shape and shape.is_static())


def _is_compressed(axes: Any) -> bool:
    node = axes.producer()
    is_joined = node is not None and node.op_type == "Concat"
    return (
        _is_compressed(node.inputs[0]) if is_joined else bool(node and node.op_type == "Compress")
    )
