"""Read softmax(mask(cap(s * q @ k.T))) @ v backwards from its last product."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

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
from mmrewrite.rules.graph.attention.products import (
    AS_IT_IS,
    HEADS_FIRST,
    Operand,
    Order,
    read_product,
    with_four_axes,
)

HIDING = -1e4  # a score that is filled with this or less gets no weight

_STEPS = ("Add", "Sub", "Where", "Mul", "Div", "Tanh")
_MAX_STEPS = 6

Step = tuple["ir.Node", int]  # a node, and which of its inputs holds the scores


class Declined(Exception):
    """Attention is left as it is. The text goes on from "... where"."""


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
    """`last` gives the result, with the axes of `written_query` in the order `result_perm`."""

    query: Operand
    key: Operand
    value: Operand
    scores: Scores
    softmax: ir.Node
    clears_nan: bool
    last: ir.Node
    written_query: Operand
    result_perm: Order

    @property
    def rank(self) -> int:
        """That of the scores."""
        return len(self.result_perm)


def match(last: ir.Node) -> Attention | None:
    """Return the attention that ends in this node, if one does."""
    second = read_product(last, left_as_is=True)
    if second is None or second.left.perm != tuple(range(second.rank)):
        return None
    weights, clears_nan = _under_nan_guard(second.left.value)
    softmax = made_by(weights, "Softmax", alone=not clears_nan)
    if softmax is None or attribute(softmax, "axis", -1) not in (-1, second.rank - 1):
        return None
    scores = _scores(operands(softmax)[0], _MAX_STEPS)
    first = read_product(scores.product, left_as_is=False) if scores else None
    if scores is None or first is None or first.perm != tuple(range(second.rank)):
        return None
    (query, left), (key, right) = unscaled(first.left.value), unscaled(first.right.value)
    scores.scale *= left * right
    *leading, features, tokens = first.right.perm
    written = Operand(query, first.left.perm)
    qkv = [written, Operand(key, (*leading, tokens, features)), second.right]
    if second.rank == 4:
        q, k, v = (_operand(each.value).then(each.perm) for each in qkv)
    elif reshaped := with_four_axes(last, qkv):
        q, k, v = reshaped
    else:
        return None
    return Attention(q, k, v, scores, softmax, clears_nan, last, written, second.perm)


def looks_like_attention(softmax: ir.Node) -> bool:
    """Whether a few nodes lead to this one from a product of two computed tensors."""
    nodes = {softmax}
    for _ in range(_MAX_STEPS):
        values = [value for node in nodes for value in operands(node)]
        products = [node for value in values if (node := made_by(value, "MatMul", "Einsum"))]
        if any((sizes := sizes_of(node.inputs[-1])) is None or len(sizes) > 2 for node in products):
            return True
        nodes = {node for value in values if (node := made_by(value, *_STEPS, "Reshape", "Concat"))}
    return False


def require_plain_numbers(found: Attention) -> None:
    """Decline what neither of the fused kernels takes."""
    if not all(is_float32(item.value) for item in (found.query, found.key, found.value)):
        raise Declined("it is not in float32")
    if not 1e-30 < found.scores.scale < math.inf:  # zero asks for the default
        raise Declined("its scale is not positive")


def hand_over(found: Attention, result: ir.Value, joined: ir.Value, heads: int, size: int) -> None:
    """Replace the attention's `result` by `joined`, which is (batch, tokens, heads * size)."""
    anchor, back, order = result.producer(), only_user(result), found.result_perm
    assert anchor is not None
    split = Operand(insert(anchor, "Reshape", joined, [0, 0, heads, size]), HEADS_FIRST)
    if found.rank != 4:
        shape = insert(anchor, "Shape", found.written_query.transposed(anchor))
        reshaped = insert(anchor, "Reshape", split.transposed(anchor), shape)
        return substitute(result, Operand(reshaped, order).transposed(anchor))
    split = split.then(order)
    if is_op(back, "Transpose") and (perm := attribute(back, "perm")):
        result, split = back.outputs[0], split.then(perm)
    merge, wanted = only_user(result), [*(sizes_of(result) or [])[:2], heads * size]
    if split.perm == AS_IT_IS and is_op(merge, "Reshape") and sizes_of(merge.outputs[0]) == wanted:
        return substitute(merge.outputs[0], joined)
    return substitute(result, split.transposed(anchor))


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
    node = made_by(value, *_STEPS, alone=True)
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
