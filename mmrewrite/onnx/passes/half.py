"""Run convolutions and linear layers in float16, and store their weights so.

What lies between them follows if it is safe in half precision. Normalisation, softmax, powers,
reductions and masks stay in float32, and so do the model's inputs and outputs.
"""

from __future__ import annotations

import numpy as np

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import add_initializer, cast_after, cast_before, folded, is_op, tidy

HALF, SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT
LARGEST = float(np.finfo(np.float16).max)

_HEAVY = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Gather")
# These can't make a value much larger than what they are given.
_FOLLOWERS = (
    *("Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Add"),
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Slice", "Split"),
)


def convert_to_half(model: ir.Model) -> int:
    """Convert the main graph, and return the number of nodes that now run in float16."""
    converter = _Converter(model)
    changes = sum(converter.convert(node) for node in list(model.graph))
    tidy(model)
    return changes


class _Converter:
    def __init__(self, model: ir.Model):
        self.model = model
        self.halves: dict[ir.Value, ir.Value] = {}

    def convert(self, node: ir.Node) -> bool:
        floats = [value for value in node.inputs if value is not None and value.dtype == SINGLE]
        if not floats or not self._should_convert(node, floats):
            return False
        for index, value in enumerate(node.inputs):
            if value in floats:
                node.replace_input_with(index, self._half_of(value, node))
        for value in node.outputs:
            single = cast_after(node, value, HALF, SINGLE)  # dropped if no user needs it
            if not is_op(node, "Gather"):  # a language model's residual sums can outgrow float16
                self.halves[single] = value
        return True

    def _should_convert(self, node: ir.Node, floats: list[ir.Value]) -> bool:
        if not is_op(node, *_HEAVY, *_FOLLOWERS):
            return False
        if any(value is not None and value.dtype is None for value in node.inputs):
            return False
        fixed = {value: array for value in floats if (array := folded(value)) is not None}
        if not all(_fits(array) for array in fixed.values()):
            return False
        computed = [value for value in floats if value not in fixed]
        if is_op(node, "Gather"):
            return not computed  # an embedding table
        if is_op(node, *_HEAVY):
            return bool(fixed)  # attention scores can overflow
        return bool(computed) and all(value in self.halves for value in computed)

    def _half_of(self, value: ir.Value, user: ir.Node) -> ir.Value:
        if value not in self.halves:
            if (array := folded(value)) is not None:
                half = array.astype(np.float16)
                self.halves[value] = add_initializer(self.model, f"{value.name}.half", half)
            else:
                self.halves[value] = cast_before(user, value, HALF)
        return self.halves[value]


def _fits(array: np.ndarray) -> bool:
    """The largest value must neither overflow nor vanish."""
    largest = np.abs(array).max(initial=0)
    return bool(largest == 0 or np.finfo(np.float16).tiny <= largest <= LARGEST)
