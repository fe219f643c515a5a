"""(a + b) * rsqrt(mean((a + b)**2) + eps) * w  ->  SkipSimplifiedLayerNormalization(a, b, w)

A norm without a residual is put as `x / sqrt(mean(x**2) + eps) * w`, the one spelling that ONNX
Runtime fuses when it loads a file. The operator that it makes of that has no domain of its own, so
ONNX's checker would reject a file that held it.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import (
    add_initializer,
    attribute,
    constant,
    insert,
    insert_many,
    is_float32,
    is_op,
    made_by,
    only_user,
    operands,
    scalar,
    sizes_of,
    substitute,
    tidy,
    width_of,
)
from mmrewrite.onnx.releases import Limits
from mmrewrite.rules.graph import CONTRIB, Optimizing

_WITH_RESIDUAL = "SkipSimplifiedLayerNormalization"


@dataclass
class _Norm:
    x: ir.Value
    mean: ir.Node
    eps: float
    weight: ir.Value | None
    result: ir.Value


@GRAPH_REWRITERS.register_pass("onnx", "onnxruntime", order=110, extra_checkers=Optimizing())
def fuse_rms_norm(rewriter: GraphRewriter, model: ir.Model) -> int:
    is_recent = (rewriter.wanted_opset or model.opset_imports[""]) >= 15
    takes_residual = is_recent and Limits.in_config(rewriter.cfg).allow(
        f"{CONTRIB}::{_WITH_RESIDUAL}"
    )

    @functools.cache
    def stored(shape: tuple[int, ...], number: float) -> ir.Value:
        return add_initializer(model, "norm", np.full(shape, number, np.float32))

    count = 0
    for node in list(model.graph):
        if (norm := _match(node)) is None:
            continue
        if not is_float32(norm.x) or not (width := width_of(norm.x)):
            rewriter.note("An RMSNorm was left unfused where it is not float32 of a fixed width.")
            continue
        weight, add = norm.weight or stored((width,), 1), made_by(norm.x, "Add")
        if takes_residual and add and _is_residual(add) and weight.is_initializer():
            inputs = *add.inputs, weight
            fused = insert_many(add, 4, _WITH_RESIDUAL, *inputs, domain=CONTRIB, epsilon=norm.eps)
            fused[1].name = fused[2].name = ""
            substitute(norm.x, fused[3])
            substitute(norm.result, fused[0])
            model.opset_imports.setdefault(CONTRIB, 1)
        else:
            _respell(norm, weight, stored((), 2), stored((), norm.eps))
        count += 1
    if count:
        tidy(model)
    return count


def _match(mean: ir.Node) -> _Norm | None:
    """Read a norm forwards from its mean."""
    x = _root_of_square(operands(mean)[0]) if is_op(mean, "ReduceMean") else None
    if x is None or x.shape is None or not attribute(mean, "keepdims", 1):
        return None
    axes = constant(mean.inputs[1]) if len(mean.inputs) > 1 else attribute(mean, "axes")
    if axes is None or np.ravel(axes).tolist() not in ([-1], [len(x.shape) - 1]):
        return None
    shifted, eps = _then(mean.outputs[0], "Add")
    root, _ = _then(shifted, "Sqrt")
    power, exponent = _then(shifted, "Pow")
    inverse = power if scalar(exponent) == -0.5 else _then(root, "Reciprocal")[0]
    result, other = _then(inverse, "Mul") if inverse else _then(root, "Div", index=1)
    if result is None or other is not x or (number := scalar(eps)) is None or not number >= 0:
        return None
    if sizes_of(result) != sizes_of(x):
        return None
    weighted, weight = _then(result, "Mul")
    if weighted is None or sizes_of(weight) != (sizes_of(x) or [])[-1:]:
        return _Norm(x, mean, number, None, result)
    return _Norm(x, mean, number, weight, weighted)


def _root_of_square(value: ir.Value) -> ir.Value | None:
    node = made_by(value, "Pow", "Mul")
    if node is None:
        return None
    x, other = operands(node)
    return x if (scalar(other) == 2 if node.op_type == "Pow" else other is x) else None


def _then(
    value: ir.Value | None, op_type: str, index: int | None = None
) -> tuple[ir.Value | None, ir.Value | None]:
    """Return the result and the other operand of the only node that reads `value`, if of a type."""
    node = only_user(value) if value else None
    if not is_op(node, op_type) or (index is not None and node.inputs[index] is not value):
        return None, None
    return node.outputs[0], next((each for each in node.inputs if each is not value), None)


def _is_residual(add: ir.Node) -> bool:
    shapes = [sizes_of(value) for value in (*add.inputs, *add.outputs)]
    is_same = all(a == b for a, b in itertools.pairwise(shapes))
    return is_same and len(shapes[0] or ()) in (2, 3)


def _respell(norm: _Norm, weight: ir.Value, two: ir.Value, eps: ir.Value) -> None:
    add = functools.partial(insert, norm.result.producer() or norm.mean)
    squares, takes_axes = add("Pow", norm.x, two), len(norm.mean.inputs) > 1
    mean = add("ReduceMean", squares, [-1]) if takes_axes else add("ReduceMean", squares, axes=[-1])
    scaled = add("Div", norm.x, add("Sqrt", add("Add", mean, eps)))
    substitute(norm.result, add("Mul", scaled, weight))
