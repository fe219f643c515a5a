"""Replace nodes of a finished ONNX model with code that is written as a translation is."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection
from typing import Any

import torch

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.builder.builder import BASE_OPSET, Builder
from mmrewrite.onnx.builder.value import Value
from mmrewrite.onnx.graphs import find_nodes, operands, substitute


class NodeBuilder(Builder):
    """Builds what takes the place of the ONNX node `replaced`."""

    def __init__(self, replaced: ir.Node, prefix: str):
        from mmrewrite.torch_compat import torchlib

        self._torchlib = torchlib
        self._root = self.nodes = []
        self._names = (f"{prefix}_{count}" for count in itertools.count())
        self._constants = {}
        self.replaced = replaced

    def fresh(self, dtype: torch.dtype, ndim: int) -> Value:
        kind = ir.TensorType(self._torchlib.onnx_dtype(dtype))
        return Value(ir.Value(name=next(self._names), type=kind), dtype, (None,) * ndim)

    def again(self, *inputs: Value | None, **options: Any) -> Any:
        """Add a node like the replaced one. `options` are those of `op`, or changed attributes."""
        attributes = {name: given.value for name, given in self.replaced.attributes.items()}
        while inputs[-1] is None:  # OpenVINO takes an input that is named "" for a given one
            inputs = inputs[:-1]
        return self.op(self.replaced.op_type, *inputs, **(attributes | options))


def replace_nodes(model: ir.Model, op_types: Collection[str], body: Callable[..., Any]) -> int:
    """Replace each node of these types with `body(g, *inputs)`, and return how many there were.

    The body returns a value for each output, or None to leave the node. An input whose rank the
    model doesn't record has an `ndim` of 0 and an `onnx.shape` of None.
    """
    if model.opset_imports.get("", 0) < BASE_OPSET:
        return 0
    nodes = find_nodes(model, *op_types)
    if not all(map(_is_typed, nodes)):
        ir.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    prefixes = (f"{body.__name__}_{count}" for count in itertools.count())
    return sum(_replace(node, body, next(prefixes)) for node in filter(_fits_torch, nodes))


def _is_typed(node: ir.Node) -> bool:
    return all(value.dtype is not None for value in operands(node))


def _fits_torch(node: ir.Node) -> bool:
    """Whether torch has the dtypes of its inputs. It has no 4-bit ones."""
    lacking = (None, ir.DataType.INT4, ir.DataType.UINT4)
    return all(value.dtype not in lacking for value in operands(node))


def _as_value(value: ir.Value) -> Value:
    assert value.dtype is not None
    dims = [size if isinstance(size, int) else None for size in value.shape or ()]
    return Value(value, ir.tensor_adapters.to_torch_dtype(value.dtype), dims)


def _replace(node: ir.Node, body: Callable[..., Any], prefix: str) -> bool:
    g = NodeBuilder(node, prefix)
    with g.adding_to(g.nodes):
        made = body(g, *(value and _as_value(value) for value in node.inputs))
        if made is None:
            return False
        made = made if isinstance(made, (list, tuple)) else [made]
        results = [(v if v.onnx.producer() in g.nodes else g.op("Identity", v)).onnx for v in made]
    node.prepend(g.nodes)
    for new in g.nodes:
        new.metadata_props.update(node.metadata_props)  # the model's line
    for old, result in zip(node.outputs, results, strict=False):
        substitute(old, result)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    return True
