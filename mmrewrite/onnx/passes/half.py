"""Run convolutions and linear layers in float16, and store their weights so.

What lies between them follows if it is safe in half precision. Normalisation, powers, sums and
products that can grow stay in float32, and so do the model's inputs and outputs.
"""

from __future__ import annotations

import numpy as np

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import (
    add_initializer,
    cast_after,
    cast_before,
    constant,
    folded,
    is_op,
    made_by,
    operands,
    tidy,
)

HALF, SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT
LARGEST = float(np.finfo(np.float16).max)

_HEAVY = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_SQUASHING = ("Sigmoid", "HardSigmoid", "Tanh", "Erf", "Softsign")
_LAYOUT = (
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Slice", "Split"),
    *("Expand", "Tile", "Pad", "DepthToSpace", "SpaceToDepth", "Identity", "Gather"),
)
# These can't make a value much larger than what they are given.
_FOLLOWERS = (
    *("Relu", "LeakyRelu", "PRelu", "Clip", "HardSwish", "Gelu", "Elu", "Selu", "Mish"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize"),
    *("Add", "Max", "Min", "Neg", "Abs", *_SQUASHING, *_LAYOUT),
)
_ATTENTION = ("MatMul", "Softmax", "Attention", "Where")
_SMALL = 2  # a factor up to this counts as not making a value larger


def convert_to_half(model: ir.Model, attention: bool = False) -> int:
    """Convert the main graph, and return the number of nodes that now run in float16.

    With `attention`, so are products of two computed values and softmax. Scores can overflow.
    """
    converter = _Converter(model, attention)
    changes = sum(converter.convert(node) for node in list(model.graph))
    tidy(model)
    return changes


class _Converter:
    def __init__(self, model: ir.Model, attention: bool):
        self.model, self.attention = model, attention
        self.halves: dict[ir.Value, ir.Value] = {}

    def convert(self, node: ir.Node) -> bool:
        data = node.inputs[:1] if is_op(node, "Resize") else node.inputs  # scales are float32
        floats = [value for value in data if value is not None and value.dtype == SINGLE]
        if not floats or not self._should_convert(node, floats):
            return False
        # A language model's residual sums can outgrow float16.
        is_embedding = is_op(node, "Gather") and folded(floats[0]) is not None
        for index, value in enumerate(data):
            if value in floats:
                node.replace_input_with(index, self._half_of(value, node))
        for value in node.outputs[:1] if is_op(node, "MaxPool") else node.outputs:  # not indices
            single = cast_after(node, value, HALF, SINGLE)  # dropped if no user needs it
            if not is_embedding:
                self.halves[single] = value
        return True

    def _should_convert(self, node: ir.Node, floats: list[ir.Value]) -> bool:
        if node.domain or any(value.dtype is None for value in operands(node)):
            return False
        if not (is_op(node, *_HEAVY) or self._follows(node)):
            return False
        fixed = {value: array for value in floats if (array := folded(value)) is not None}
        if not all(_fits(array) for array in fixed.values()):
            return False
        computed = [value for value in floats if value not in fixed]
        if not computed and is_op(node, "Where"):  # a mask of 0 and -inf
            return all((array == array.astype(np.float16)).all() for array in fixed.values())
        if not computed:
            return is_op(node, *_HEAVY, "Gather")  # an embedding table
        if is_op(node, *_HEAVY) and fixed:
            return True
        if is_op(node, "MatMul"):  # softmax may have stayed in float32, for its mask
            return self.attention and any(value in self.halves for value in computed)
        waiting = [value for value in computed if value not in self.halves]
        is_gated = (
            is_op(node, "Mul") and len(waiting) < len(computed) and all(map(_is_small, waiting))
        )
        return not is_op(node, *_HEAVY) and (is_gated or not waiting)

    def _follows(self, node: ir.Node) -> bool:
        """Whether the node is safe in float16 if its inputs are."""
        if is_op(node, "Mul"):  # by a gate or a scale, as in SiLU
            return any(map(_is_small, operands(node)))
        if is_op(node, "Div"):
            divisor = folded(node.inputs[1])
            return divisor is not None and bool((np.abs(divisor) * _SMALL >= 1).all())
        if is_op(node, "ReduceMean"):
            return _is_global_pooling(node)
        return is_op(node, *_FOLLOWERS) or (self.attention and is_op(node, *_ATTENTION))

    def _half_of(self, value: ir.Value, user: ir.Node) -> ir.Value:
        if value not in self.halves:
            if (array := folded(value)) is not None:
                half = array.astype(np.float16)
                self.halves[value] = add_initializer(self.model, f"{value.name}.half", half)
            else:
                self.halves[value] = cast_before(user, value, HALF)
        return self.halves[value]


def _is_small(value: ir.Value, depth: int = 6) -> bool:
    """Whether a value is a small constant, or made from such and from gates, as 1 + erf(x) is."""
    if (array := folded(value)) is not None:
        return bool(np.abs(array).max(initial=0) <= _SMALL)
    if (cast := made_by(value, "Cast")) and operands(cast)[0].dtype == ir.DataType.BOOL:
        return True
    if node := made_by(value, "Cast", "Add", "Mul", *_LAYOUT):
        floats = [each for each in operands(node) if each.dtype in (HALF, SINGLE)]
        return bool(depth and floats) and all(_is_small(each, depth - 1) for each in floats)
    return made_by(value, *_SQUASHING, "Softmax") is not None


def _is_global_pooling(mean: ir.Node) -> bool:
    x, given = (*mean.inputs, None)[:2]
    axes, rank = mean.attributes.get_ints("axes") or constant(given), len((x and x.shape) or ())
    return rank > 3 and axes is not None and {n % rank for n in axes} == set(range(2, rank))


def _fits(array: np.ndarray) -> bool:
    """The largest finite value must neither overflow nor vanish."""
    largest = np.abs(array).max(initial=0, where=~np.isinf(array))
    return bool(largest == 0 or np.finfo(np.float16).tiny <= largest <= LARGEST)
