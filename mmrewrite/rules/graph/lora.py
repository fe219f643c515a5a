"""x @ W + s * (x @ A) @ B  ->  x @ (W + s * A @ B)

A LoRA adapter that was not merged, peft's or written by hand, on a linear layer, a convolution or
an embedding. The sum is worked out while the file is written.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import (
    add_initializer,
    attribute,
    find_nodes,
    folded,
    is_float32,
    made_by,
    only_user,
    operands,
    sizes_of,
    substitute,
    tidy,
    unscaled,
    width_of,
)
from mmrewrite.rules.graph import Optimizing

_WINDOW = {"strides": 1, "dilations": 1, "pads": 0, "group": 1, "auto_pad": "NOTSET"}


@dataclass
class _Layer:
    """A node that is linear in its weight, which is input `index`."""

    node: ir.Node
    index: int

    @property
    def x(self) -> ir.Value:
        return _under_reshapes(operands(self.node)[1 - self.index], alone=False)

    @property
    def weight(self) -> ir.Value:
        return operands(self.node)[self.index]

    @property
    def has_outputs_first(self) -> bool:
        return self.node.op_type == "Conv" or bool(attribute(self.node, "transB"))

    @property
    def kind(self) -> object:
        """Layers of one kind read their input alike."""
        if self.node.op_type != "Conv":
            return self.node.op_type == "Gather"
        given = {name: attribute(self.node, name, usual) for name, usual in _WINDOW.items()}
        unusual = {name: x for name, x in given.items() if np.any(np.array(x) != _WINDOW[name])}
        window = (sizes_of(self.weight) or [])[2:]
        return unusual, [] if set(window) == {1} else window

    def matrix(self) -> np.ndarray:
        """Return the weight as (inputs, outputs)."""
        array = np.asarray(folded(self.weight))
        return array.reshape(len(array), -1).T if self.has_outputs_first else array


@GRAPH_REWRITERS.register_pass("onnx", order=50, extra_checkers=Optimizing())
def fold_lora(rewriter: GraphRewriter, model: ir.Model) -> int:
    count = 0
    for node in find_nodes(model, "Add"):
        for base, adapter in itertools.permutations(operands(node)):
            if (found := _adapter(adapter)) is None:
                continue
            down, up, scale = found
            layer = _base(base)
            if layer is None or layer.x is not down.x or layer.kind != down.kind:
                if len(down.x.consumers()) > 1:
                    rewriter.note(
                        "A LoRA adapter was left apart where it is not added straight to a layer "
                        "with the same input and a float32 weight."
                    )
            elif not _is_own(layer.weight):
                rewriter.note("A LoRA adapter was left apart where its layer's weight is shared.")
            elif sizes_of(base) == sizes_of(adapter) == sizes_of(node.outputs[0]):
                count += _fold(model, node, base, layer, down.matrix() * scale, up.matrix())
                break
    if count:
        tidy(model)
    return count


def _adapter(value: ir.Value) -> tuple[_Layer, _Layer, float] | None:
    """Read `s * up(down(x))`, of layers without a bias that narrow and widen again."""
    layers, scale = list[_Layer](), 1.0
    while len(layers) < 2:
        value, factor = unscaled(_under_reshapes(value))
        scale *= factor
        if (layer := _layer(_under_reshapes(value))) is None or len(operands(layer.node)) > 2:
            return None
        layers.append(layer)
        value = operands(layer.node)[1 - layer.index]
    up, down = layers
    is_pointwise = up.kind == (({}, []) if down.node.op_type == "Conv" else False)
    return (down, up, scale) if is_pointwise and attribute(down.node, "group", 1) == 1 else None


def _base(value: ir.Value) -> _Layer | None:
    """Return the layer that makes `value`, or that and a bias."""
    value = _under_reshapes(value)
    if add := made_by(value, "Add", alone=True):
        value, bias = sorted(operands(add), key=lambda each: each.is_initializer())
        if not bias.is_initializer() or sizes_of(value) != sizes_of(add.outputs[0]):
            return None
    return _layer(value)


def _layer(value: ir.Value) -> _Layer | None:
    node = made_by(value, "MatMul", "Gemm", "Conv", "Gather", alone=True)
    if node is None or any(attribute(node, name) for name in ("transA", "axis")):
        return None
    layer = _Layer(node, int(node.op_type != "Gather"))
    is_matrix = node.op_type == "Conv" or len(layer.weight.shape or ()) == 2
    stored = _stored(layer.weight)
    is_constant = stored.is_initializer() and not stored.is_graph_input() and is_float32(stored)
    return layer if is_matrix and is_constant and attribute(node, "alpha", 1) == 1 else None


def _stored(weight: ir.Value) -> ir.Value:
    turn = made_by(weight, "Transpose")
    return operands(turn)[0] if turn else weight


def _is_own(weight: ir.Value) -> bool:
    return bool(only_user(weight) and only_user(_stored(weight)))


def _under_reshapes(value: ir.Value, alone: bool = True) -> ir.Value:
    """Look through reshapes that keep the last axis, as around a Gemm."""
    node = made_by(value, "Reshape", alone=alone)
    if node and 0 < width_of(value) == width_of(node.inputs[0]):
        return _under_reshapes(operands(node)[0], alone)
    return value


def _fold(
    model: ir.Model, add: ir.Node, base: ir.Value, layer: _Layer, a: np.ndarray, b: np.ndarray
) -> bool:
    from mmrewrite.onnx.streaming import Streamed

    weight = np.asarray(folded(layer.weight))
    left, right = (b.T, a.T) if layer.has_outputs_first else (a, b)
    if (len(left), right.shape[1]) != (len(weight), math.prod(weight.shape[1:])):
        return False

    def rows(some: slice) -> np.ndarray:
        return weight[some] + (left[some] @ right).reshape(-1, *weight.shape[1:])

    merged = add_initializer(model, f"{_stored(layer.weight).name}.merged", Streamed(weight, rows))
    layer.node.replace_input_with(layer.index, merged)
    substitute(add.outputs[0], base)
    assert add.graph is not None
    add.graph.remove(add, safe=True)  # so that the next adapter finds the layer with one user
    return True
