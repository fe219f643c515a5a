"""Read softmax(mask(cap(s * q @ k.T))) @ v backwards from its last product."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import (
    attribute,
    insert,
    is_float32,
    is_op,
    made_by,
    only_user,
    operands,
    scalar,
    sizes_in,
    sizes_of,
    substitute,
    unscaled,
)

HEADS_FIRST = (0, 2, 1, 3)
AS_IT_IS = (0, 1, 2, 3)
HIDING = -1e4  # a score that is filled with this or less gets no weight

_MAX_STEPS = 6

Step = tuple["ir.Node", int]  # a node, and which of its inputs holds the scores


class Declined(Exception):
    """Attention is left as it is. The text goes on from "... where"."""


@dataclass
class Operand:
    """`value` transposed by `perm` is (batch, heads, tokens, features)."""

    value: ir.Value
    perm: tuple[int, ...] = AS_IT_IS

    @property
    def sizes(self) -> list[Any]:
        sizes = sizes_of(self.value) or []
        return [sizes[axis] for axis in self.perm] if len(sizes) == 4 else []

    def then(self, perm: tuple[int, ...]) -> Operand:
        return Operand(self.value, tuple(self.perm[axis] for axis in perm))

    def joined(self, anchor: ir.Node, width: int) -> ir.Value:
        """Return it as (batch, tokens, heads * features), as it often was to begin with."""
        value, order = self.value, self.then(HEADS_FIRST).perm
        if order != AS_IT_IS:
            value = insert(anchor, "Transpose", value, perm=order)
        split = made_by(value, "Reshape")
        if split and sizes_of(split.inputs[0]) == [*self.sizes[::2], width]:
            return operands(split)[0]
        joined = insert(anchor, "Reshape", value, [0, 0, width])
        if shape := self.value.shape:
            joined.dtype = ir.DataType.FLOAT
            joined.shape = ir.Shape([shape[order[0]], shape[order[1]], width])
        return joined


@dataclass
class Scores:
    """`product`, times `scale`, capped at `cap` unless that is 0, and then taken through `steps`.

    The steps add masks and fill in. `scale` and `cap` include the factors that are among them.
    """

    product: ir.Node
    scale: float = 1.0
    cap: float = 0.0
    steps: list[Step] = field(default_factory=list)

    @property
    def masking(self) -> tuple[object, ...]:
        """What the steps do, which is equal for layers that share a mask."""
        return tuple(
            (node.op_type, node.inputs[:index], node.inputs[index + 1 :])
            for node, index in self.steps
        )

    @property
    def fills(self) -> list[float]:
        fills = (node.inputs[3 - index] for node, index in self.steps if node.op_type == "Where")
        return [scalar(each) or 0 for each in fills]


@dataclass
class Attention:
    query: Operand
    key: Operand
    value: Operand
    scores: Scores
    clears_nan: bool
    last: ir.Node


def match(last: ir.Node) -> Attention | None:
    """Return the attention that ends in this node, if one does."""
    if (factors := _factors(last)) is None or factors[0].perm != AS_IT_IS:
        return None
    weights, clears_nan = _under_nan_guard(factors[0].value)
    softmax = made_by(weights, "Softmax", alone=not clears_nan)
    if softmax is None or attribute(softmax, "axis", -1) not in (-1, 3):
        return None
    scores = _scores(operands(softmax)[0], _MAX_STEPS)
    if scores is None or (pair := _factors(scores.product)) is None:
        return None
    (query, left), (key, right) = (unscaled(item.value) for item in pair)
    scores.scale *= left * right
    query_key = _operand(query).then(pair[0].perm), _operand(key).then(pair[1].perm)
    value = _operand(factors[1].value).then(factors[1].perm)
    return Attention(query_key[0], query_key[1].then((0, 1, 3, 2)), value, scores, clears_nan, last)


def require_plain_numbers(found: Attention) -> None:
    """Decline what neither of the fused kernels takes."""
    if not all(is_float32(item.value) for item in (found.query, found.key, found.value)):
        raise Declined("it is not in float32")
    if not 1e-30 < found.scores.scale < math.inf:  # zero asks for the default
        raise Declined("its scale is not positive")


def hand_over(result: ir.Value, joined: ir.Value, heads: int, features: int) -> None:
    """Replace `result`, which has heads first, by `joined`: (batch, tokens, heads * features)."""
    anchor, back = result.producer(), only_user(result)
    assert anchor is not None
    split = insert(anchor, "Reshape", joined, [0, 0, heads, features])
    if not is_op(back, "Transpose") or attribute(back, "perm") != HEADS_FIRST:
        return substitute(result, insert(anchor, "Transpose", split, perm=HEADS_FIRST))
    result, merge = back.outputs[0], only_user(back.outputs[0])
    wanted = [*(sizes_of(result) or [])[:2], heads * features]
    if is_op(merge, "Reshape") and len(wanted) == 3 and sizes_of(merge.outputs[0]) == wanted:
        return substitute(merge.outputs[0], joined)
    return substitute(result, split)


def _factors(node: ir.Node) -> tuple[Operand, Operand] | None:
    """Return `a` and `b` if the node computes `a @ b`."""
    if is_op(node, "MatMul"):
        return Operand(operands(node)[0]), Operand(operands(node)[1])
    if not is_op(node, "Einsum"):
        return None
    terms = attribute(node, "equation").replace(" ", "").replace("->", ",").split(",")
    if len(terms) != 3 or any(len(term) != 4 or len(set(term)) != 4 for term in terms):
        return None
    a, b, result = terms
    inner = "".join(set(a) - set(result))
    wanted = result[:3] + inner, result[:2] + inner + result[3]
    if any(sorted(term) != sorted(order) for term, order in zip((a, b), wanted, strict=True)):
        return None
    left, right = operands(node)
    return Operand(left, (*map(a.index, wanted[0]),)), Operand(right, (*map(b.index, wanted[1]),))


def _under_nan_guard(weights: ir.Value) -> tuple[ir.Value, bool]:
    """Look through `where(isnan(p), 0, p)`."""
    where = made_by(weights, "Where", alone=True)
    test = where and made_by(where.inputs[0], "IsNaN", alone=True)
    if where and test and scalar(where.inputs[1]) == 0 and test.inputs[0] is where.inputs[2]:
        inner = operands(where)[2]
        if len(inner.consumers()) == 2 and not inner.is_graph_output():
            return inner, True
    return weights, False


def _scores(value: ir.Value, depth: int) -> Scores | None:
    if product := made_by(value, "MatMul", "Einsum", alone=True):
        return Scores(product)
    node = made_by(value, "Add", "Sub", "Where", "Mul", "Div", "Tanh", alone=True)
    if node is None or not depth:
        return None
    inner, factor = unscaled(value)
    for index in _carriers(node) if inner is value else [node.inputs.index(inner)]:
        if (scores := _scores(operands(node)[index], depth - 1)) is None:
            continue
        if node.op_type == "Tanh":
            return None if scores.steps or scores.cap else Scores(scores.product, scores.scale, 1.0)
        if inner is value or scores.steps:
            scores.steps.append((node, index))
        scores.scale, scores.cap = scores.scale * factor, scores.cap * factor
        return scores if scores.cap >= 0 else None
    return None


def _carriers(node: ir.Node) -> list[int]:
    """Return which inputs of a node that masks or caps scores may be the scores."""
    if node.op_type == "Where":
        return [index for index in (1, 2) if (scalar(node.inputs[3 - index]) or 0) <= HIDING]
    return {"Add": [0, 1], "Sub": [0], "Tanh": [0]}.get(node.op_type, [])


def _operand(value: ir.Value) -> Operand:
    """Look through the transposes that lead to `value`."""
    node = made_by(value, "Transpose")
    if node and len(perm := attribute(node, "perm", ())) == 4:
        return _operand(operands(node)[0]).then(perm)
    if (inner := _under_reshaped_transpose(value)) is not None:
        return _operand(inner).then((0, 1, 3, 2))
    return Operand(value)


def _under_reshaped_transpose(value: ir.Value) -> ir.Value | None:
    """The exporter writes `k.mT` as (b, h, t, d) -> (-1, t, d) -> (-1, d, t) -> (b, h, d, t)."""
    outer = made_by(value, "Reshape")
    swap = made_by(outer.inputs[0], "Transpose") if outer else None
    if outer is None or swap is None or attribute(swap, "perm") != (0, 2, 1):
        return None
    inner = made_by(swap.inputs[0], "Reshape")
    if inner is None or len(sizes := sizes_of(inner.inputs[0]) or []) != 4:
        return None
    merged, restored = sizes_in(operands(inner)[1]) or [], sizes_in(operands(outer)[1])
    batch, heads, tokens, features = sizes
    is_it = merged[1:] == [tokens, features] and restored == [batch, heads, features, tokens]
    return operands(inner)[0] if is_it else None
