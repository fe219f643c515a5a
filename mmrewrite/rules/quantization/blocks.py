"""Store in blocks the weights that `int8_weights` and `int4` have rounded.

The captured model has their values in float. A constant is replaced only if it equals rounded rows
exactly, however it was named, transposed or sliced on the way.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import (
    attribute,
    constant,
    folded,
    insert,
    is_op,
    made_by,
    operands,
    substitute,
    tidy,
)
from mmrewrite.onnx.passes.blocks import (
    DOMAIN,
    STANDARD_OPSET,
    CompressedMatrix,
    ContribMatrix,
    StandardMatrix,
    StoredMatrix,
)
from mmrewrite.onnx.releases import Limits

if TYPE_CHECKING:
    from mmrewrite.quantization.weights.layers import Rounded

_CONTRIB = (f"{DOMAIN}::MatMulNBits", f"{DOMAIN}::GatherBlockQuantized")


@GRAPH_REWRITERS.register_pass("onnx", order=5)
def weights_in_blocks(rewriter: GraphRewriter, model: ir.Model) -> int:
    """W = (code - zero) * scale. It runs before any rule that merges or folds weights."""
    if not (rounded := getattr(rewriter, "rounded_weights", ())):
        return 0
    form = _form(rewriter)
    if form is not ContribMatrix and model.opset_imports[""] < STANDARD_OPSET:
        from onnxscript.version_converter import convert_version

        convert_version(model, STANDARD_OPSET)
    matrices = _Matrices(model, rounded, form)
    count = sum(_pack(node, matrices) for node in list(model.graph.all_nodes()))
    tidy(model)
    for weight in list(model.graph.initializers.values()):
        if name := _unpack_on_loading(weight, matrices):
            count += 1
            rewriter.note(f"{name} is stored in blocks, and used in float where no kernel fits.")
    tidy(model)
    return count


def _form(rewriter: GraphRewriter) -> type[StoredMatrix]:
    if rewriter.backend == "openvino":
        return CompressedMatrix
    is_allowed = Limits.in_config(rewriter.cfg).allow(*_CONTRIB, since="1.23")
    return ContribMatrix if is_allowed and rewriter.backend == "onnxruntime" else StandardMatrix


class _Matrices:
    """Finds the rounded rows that an array holds."""

    def __init__(self, model: ir.Model, rounded: Sequence[Rounded], form: type[StoredMatrix]):
        self.model, self.rounded, self.form = model, rounded, form
        self._stored = functools.cache(self._store)
        self._firsts = [each.blocks.first_column().numpy() for each in rounded]

    def find(self, array: np.ndarray | None) -> StoredMatrix | None:
        if array is None or array.ndim != 2 or array.dtype != np.float32 or not array.size:
            return None
        for index, ((_, blocks), firsts) in enumerate(zip(self.rounded, self._firsts, strict=True)):
            if blocks.width != array.shape[1] or len(firsts) < len(array):
                continue
            for start in np.flatnonzero(
                firsts[: len(firsts) - len(array) + 1] == array[0, 0]
            ).tolist():
                ends = (1, len(array))  # one row tells most candidates apart
                if all(np.array_equal(blocks.rows(start, n).values(), array[:n]) for n in ends):
                    return self._stored(index, start, len(array))
        return None

    def _store(self, index: int, start: int, count: int) -> StoredMatrix:
        layer, whole = self.rounded[index]
        blocks = whole.rows(start, count)
        name = layer.name if count == len(whole.codes) else f"{layer.name}.{start}"
        arrays = (x.numpy() for x in (blocks.codes, blocks.scales[..., 0], blocks.zeros[..., 0]))
        return self.form(self.model, name, blocks.bits, blocks.width, *arrays)


def _pack(node: ir.Node, matrices: _Matrices) -> bool:
    """Replace a product with a rounded matrix, or a lookup in one."""
    if is_op(node, "Gather") and not attribute(node, "axis"):
        table, indices = operands(node)
        found = matrices.find(_weight(table))
        result = found and found.rows(node, indices)
    elif is_op(node, "MatMul", "Gemm") and not attribute(node, "transA"):
        x, factor, *bias = operands(node)
        weight = _weight(factor)
        if weight is None or {attribute(node, "alpha", 1), attribute(node, "beta", 1)} != {1}:
            return False
        found = matrices.find(weight if attribute(node, "transB") else weight.T)
        result = found and found.product(node, x)
        if result and bias:
            result.type, result.shape = node.outputs[0].type, node.outputs[0].shape
            result = insert(node, "Add", result, *bias)
    else:
        return False
    if result:
        substitute(node.outputs[0], result)
    return bool(result)


def _weight(value: ir.Value) -> np.ndarray | None:
    """Return a constant, also if it is one of a stack, as an expert's is, or a part of one."""
    node = made_by(value, "Gather", "Split", "Transpose")
    if node is None or (whole := _weight(operands(node)[0])) is None:
        return folded(value)
    if node.op_type == "Transpose":
        return whole.transpose(attribute(node, "perm"))
    given = folded(node.inputs[1]) if node.inputs[1:] else None
    if given is None or attribute(node, "axis"):
        return None
    if node.op_type == "Split":
        return np.split(whole, given.cumsum())[node.outputs.index(value)]
    return None if given.ndim else whole[int(given)]


def _unpack_on_loading(weight: ir.Value, matrices: _Matrices) -> str | None:
    """Compute a weight that something else reads from its blocks, and return its layer's name."""
    array = constant(weight, math.inf)
    if array is None or array.ndim < 2 or array.dtype != np.float32 or not array.size:
        return None
    for axis in (-1, -2):
        turned = np.moveaxis(array, axis, -1)
        if found := matrices.find(turned.reshape(-1, turned.shape[-1])):
            anchor = matrices.model.graph[0]
            everything = np.arange(len(found.codes)).reshape(turned.shape[:-1])
            result = found.rows(anchor, insert(anchor, "Constant", value=ir.tensor(everything)))
            if axis == -2:
                order = (*range(array.ndim - 2), array.ndim - 1, array.ndim - 2)
                result = insert(anchor, "Transpose", result, perm=order)
            substitute(weight, result)
            return found.name
    return None
