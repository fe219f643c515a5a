"""Small edits and look-ups that the passes share."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

# What a quantized layer does to its weight before rounding it.
_FOLDABLE: dict[str, Callable[..., Any]] = {
    "Identity": lambda node, x: x,
    "Cast": lambda node, x: x.astype(ir.DataType(node.attributes.get_int("to")).numpy()),
    "CastLike": lambda node, x, like: x.astype(like.dtype),
    "Mul": lambda node, x, y: x * y,
    "Div": lambda node, x, y: x / y if x.dtype.kind == "f" else None,
    "Min": lambda node, *xs: np.minimum(*xs) if len(xs) == 2 else None,
    "Max": lambda node, *xs: np.maximum(*xs) if len(xs) == 2 else None,
    "Neg": lambda node, x: -x,
    "Reshape": lambda node, x, shape: x.reshape(shape) if shape.all() else None,
    "Transpose": lambda node, x: x.transpose(node.attributes.get_ints("perm")),
}


def nodes_of(model: ir.Model, *op_types: str) -> list[ir.Node]:
    """List the standard nodes of these types, in branches and loops too."""
    return [node for node in model.graph.all_nodes() if is_op(node, *op_types)]


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.op_type in op_types and node.domain == ""


def constant(value: ir.Value | None) -> np.ndarray | None:
    """Return the array that `value` always holds, or None if that can't be worked out."""
    if value is None or value.is_graph_input():
        return None
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return np.asarray(tensor.numpy())
    node = value.producer()
    if not is_op(node, *_FOLDABLE):
        return None
    arrays = list(itertools.takewhile(lambda x: x is not None, map(constant, node.inputs)))
    result = _FOLDABLE[node.op_type](node, *arrays) if len(arrays) == len(node.inputs) else None
    return None if result is None else np.asarray(result)


def add_initializer(model: ir.Model, name: str, array: np.ndarray) -> ir.Value:
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
    name = next(name for name in names if name not in model.graph.initializers)
    tensor = ir.tensor(np.array(array, order="C"), name=name)
    value = ir.Value(
        name=name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor
    )
    model.graph.register_initializer(value)
    return value


def bypass(node: ir.Node, replacement: ir.Value) -> bool:
    """Let the users of `node` read `replacement`, unless it makes an output of its graph."""
    if node.outputs[0].is_graph_output():
        return False
    node.outputs[0].replace_all_uses_with(replacement)
    node.graph.remove(node, safe=True)
    return True


def drop_unused(model: ir.Model) -> None:
    RemoveUnusedNodesPass()(model)
