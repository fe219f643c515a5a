"""Store the weights and biases of quantized layers as integers.

Transpose(DQ(Q(W)))  ->  DQ(int8 W')
Conv(DQ(x), DQ(W), b)  ->  Conv(DQ(x), DQ(W), DQ(int32 b)), with scale(b) = scale(x) * scale(W)
"""

from __future__ import annotations

import numpy as np

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import (
    add_initializer,
    attribute,
    bypass,
    find_nodes,
    folded,
    insert,
    is_op,
    made_by,
    substitute,
    tidy,
)


def store_weights(model: ir.Model) -> int:
    changes = 0
    for node in find_nodes(model, "QuantizeLinear", "DequantizeLinear"):
        for index, value in enumerate(node.inputs[1:], 1):
            if value is not None and value.producer() and (array := folded(value)) is not None:
                node.replace_input_with(index, add_initializer(model, f"{value.name}.kept", array))
    for node in find_nodes(model, "QuantizeLinear"):
        integers = _rounded(node)
        if integers is not None and not node.outputs[0].is_graph_output():
            users = node.outputs[0].consumers()
            if len(users) == 1 and _absorb_transpose(users[0], integers.ndim):
                integers = integers.T
            changes += bypass(node, add_initializer(model, f"{node.outputs[0].name}.int", integers))
    tidy(model)
    return changes


def _rounded(node: ir.Node) -> np.ndarray | None:
    if len(node.inputs) != 3 or attribute(node, "block_size"):
        return None
    x, scale, zero = (folded(value) for value in node.inputs)
    if x is None or scale is None or zero is None or zero.dtype not in (np.int8, np.uint8):
        return None
    if scale.size > 1:
        axis = node.attributes.get_int("axis", 1) % x.ndim
        scale, zero = (item.reshape(-1, *[1] * (x.ndim - axis - 1)) for item in (scale, zero))
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(x / scale) + zero, limits.min, limits.max).astype(zero.dtype)


def _absorb_transpose(dequantize: ir.Node, rank: int) -> bool:
    """A runtime fuses a product only if its operand comes straight from DequantizeLinear."""
    result = dequantize.outputs[0]
    users = result.consumers()
    if rank != 2 or not is_op(dequantize, "DequantizeLinear") or result.is_graph_output():
        return False
    if len(users) != 1 or not is_op(users[0], "Transpose"):
        return False
    if tuple(users[0].attributes.get_ints("perm", (1, 0))) != (1, 0):
        return False
    shape = users[0].outputs[0].shape
    if not bypass(users[0], result):
        return False
    result.shape = shape
    axis = dequantize.attributes.get_int("axis", 1) % 2
    dequantize.attributes["axis"] = ir.AttrInt64("axis", 1 - axis)
    return True


def spell_out_weights(model: ir.Model) -> int:
    """Dequantize each stored weight by plain arithmetic, so that no integer kernel takes it."""
    changes = 0
    for node in find_nodes(model, "DequantizeLinear"):
        integers, scale, zero = (*map(folded, node.inputs), None)[:3]
        if integers is None or scale is None or zero is None or attribute(node, "block_size"):
            continue
        axis = node.attributes.get_int("axis", 1) % max(integers.ndim, 1)
        shape = [-1, *[1] * (integers.ndim - axis - 1)] if scale.size > 1 else []
        name = node.outputs[0].name
        y = insert(node, "Cast", node.inputs[0], to=int(ir.DataType.from_numpy(scale.dtype)))
        if zero.any():
            offset = zero.astype(scale.dtype).reshape(shape)
            y = insert(node, "Sub", y, add_initializer(model, f"{name}.zero", offset))
        y = insert(node, "Mul", y, add_initializer(model, f"{name}.scale", scale.reshape(shape)))
        substitute(node.outputs[0], y)
        changes += 1
    tidy(model)
    return changes


def store_biases(model: ir.Model) -> int:
    changes = 0
    for node in find_nodes(model, "Conv", "Gemm"):
        bias = folded(node.inputs[2]) if len(node.inputs) > 2 else None
        scale = _accumulator_scale(node)
        if bias is None or scale is None or bias.ndim != 1 or scale.size not in (1, bias.size):
            continue
        with np.errstate(all="ignore"):
            steps = np.rint(bias.astype(np.float64) / scale)
        if not (np.abs(steps) < 2**31).all():
            continue
        name = f"{node.outputs[0].name}.bias"
        parts = {"int": steps.astype(np.int32), "scale": scale}
        parts["zero"] = np.zeros(scale.shape, np.int32)
        inputs = [add_initializer(model, f"{name}.{part}", array) for part, array in parts.items()]
        node.replace_input_with(2, insert(node, "DequantizeLinear", *inputs, axis=0))
        changes += 1
    tidy(model)
    return changes


def _accumulator_scale(node: ir.Node) -> np.ndarray | None:
    operands = [n for value in node.inputs[:2] if (n := made_by(value, "DequantizeLinear"))]
    if len(operands) != 2:
        return None
    if any(node.attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta")):
        return None
    x, weight = (folded(operand.inputs[1]) for operand in operands)
    if x is None or weight is None or x.size != 1 or x.dtype != np.float32:
        return None
    outputs_axis = 0 if node.op_type == "Conv" or attribute(node, "transB") else 1
    if weight.size > 1 and operands[1].attributes.get_int("axis", 1) != outputs_axis:
        return None
    return np.asarray(x.reshape(()) * weight)


def raise_bias_ranks(model: ir.Model) -> int:
    """Give the bias after a batched integer product the product's rank, with leading ones."""
    changes = 0
    for node in find_nodes(model, "MatMul"):
        product = node.outputs[0]
        if product.shape is None or len(product.shape) < 3:
            continue
        if not all(made_by(value, "DequantizeLinear") for value in node.inputs):
            continue
        for user, index in list(product.uses()):
            bias = folded(user.inputs[1 - index]) if is_op(user, "Add") else None
            if bias is not None and bias.ndim == 1:
                raised = bias.reshape(*[1] * (len(product.shape) - 1), -1)
                name = f"{product.name}.bias"
                user.replace_input_with(1 - index, add_initializer(model, name, raised))
                changes += 1
    tidy(model)
    return changes
