"""softmax(s * q @ k.T + mask) @ v  ->  MultiHeadAttention(q, k, v, mask)

ONNX Runtime doesn't find attention in what torch exports. Its own kernel spares the transposes
into heads, the biases' additions and several passes over the scores.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import (
    attribute,
    insert,
    is_float32,
    is_op,
    made_by,
    operands,
    scalar,
    sizes_in,
    sizes_of,
    substitute,
    tidy,
)
from mmrewrite.rules.graph import NonStandardAllowed, Optimizing

Insert = Callable[..., "ir.Value"]  # `insert`, bound to its anchor

DOMAIN = "com.microsoft"
HEADS_FIRST = (0, 2, 1, 3)


@dataclass
class Operand:
    """`value` transposed by `perm` is (batch, heads, tokens, features)."""

    value: ir.Value
    perm: tuple[int, ...] = (0, 1, 2, 3)

    @property
    def sizes(self) -> list[Any]:
        sizes = sizes_of(self.value) or []
        return [sizes[axis] for axis in self.perm] if len(sizes) == 4 else []

    def then(self, perm: tuple[int, ...]) -> Operand:
        return Operand(self.value, tuple(self.perm[axis] for axis in perm))


@dataclass
class Attention:
    query: Operand
    key: Operand
    value: Operand
    mask: ir.Value | None
    scale: float


@GRAPH_REWRITERS.register_pass(
    "onnx",
    "onnxruntime",
    order=100,
    extra_checkers=(Optimizing(), NonStandardAllowed(f"{DOMAIN}::MultiHeadAttention")),
)
def fuse_attention(rewriter: GraphRewriter, model: ir.Model) -> int:
    count = 0
    if (rewriter.wanted_opset or model.opset_imports[""]) < 15:  # meant for older runtimes
        return 0
    for node in list(model.graph):
        found = _match(node) if is_op(node, "MatMul") else None
        if isinstance(found, str):
            rewriter.note(f"Attention was left unfused where {found}.")
        elif found is not None:
            _fuse(node, found)
            count += 1
    if count:
        model.opset_imports.setdefault(DOMAIN, 1)
        tidy(model)
    return count


def _match(last: ir.Node) -> Attention | str | None:
    """Read attention backwards from its last product. Text says why a match is declined."""
    weights, clears_nan = _under_nan_guard(operands(last)[0])
    softmax = made_by(weights, "Softmax", alone=not clears_nan)
    if softmax is None or attribute(softmax, "axis", -1) not in (-1, 3):
        return None
    product, mask, scale = _scores(operands(softmax)[0])
    if product is None:
        return None
    (query, left), (key, right) = (_unscaled(item) for item in operands(product))
    qkv = _operand(query), _operand(key).then((0, 1, 3, 2)), _operand(operands(last)[1])
    found = Attention(*qkv, mask, scale * left * right)
    if not all(is_float32(item.value) for item in qkv):
        return "it is not in float32"
    if any(item.perm != HEADS_FIRST for item in qkv):
        return "query, key and value don't come by token, so that the fused kernel is slower"
    if not _has_plain_heads(found):
        return "query, key and value are not known to share their batch size and heads"
    if not math.isfinite(found.scale) or found.scale <= 1e-30:  # zero asks for the default
        return "its scale is not positive"
    if mask is not None and not _mask_fits(found):
        return "its mask is not known to fit the scores"
    if clears_nan and mask is not None and not _is_finite(mask):
        return "its mask may hide a whole row, for which the fused kernel gives NaN"
    return found


def _under_nan_guard(weights: ir.Value) -> tuple[ir.Value, bool]:
    """Look through `where(isnan(p), 0, p)`."""
    where = made_by(weights, "Where", alone=True)
    test = where and made_by(where.inputs[0], "IsNaN", alone=True)
    if where and test and scalar(where.inputs[1]) == 0 and test.inputs[0] is where.inputs[2]:
        inner = operands(where)[2]
        if len(inner.consumers()) == 2 and not inner.is_graph_output():
            return inner, True
    return weights, False


def _scores(scores: ir.Value) -> tuple[ir.Node | None, Any, float]:
    """Take `(q @ k) * scale + mask` apart into the product's node, the mask and the scale."""
    add = made_by(scores, "Add", alone=True)
    for term, mask in itertools.permutations(operands(add)) if add else [(scores, None)]:
        term, scale = _unscaled(term)
        if product := made_by(term, "MatMul", alone=True):
            return product, mask, scale
    return None, None, 1.0


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    if node := made_by(value, "Mul", "Div", alone=True):
        for other, number in [operands(node)] + [operands(node)[::-1]] * (node.op_type == "Mul"):
            if factor := scalar(number):
                return other, factor if node.op_type == "Mul" else 1 / factor
    return value, 1.0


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


def _has_plain_heads(found: Attention) -> bool:
    query, key, value = found.query.sizes, found.key.sizes, found.value.sizes
    if not (query and key and value) or not query[:2] == key[:2] == value[:2]:
        return False
    widths = (query[1], query[3], key[3], value[3])
    return all(isinstance(size, int) and size > 0 for size in widths) and query[3] == key[3]


def _mask_fits(found: Attention) -> bool:
    """The mask must not be what gives the scores their size."""
    sizes = sizes_of(found.mask)
    scores = [*found.query.sizes[:3], found.key.sizes[2]]
    if sizes is None or len(sizes) > 4:
        return False
    pairs = zip(reversed(sizes), reversed(scores), strict=False)
    return all(ours == 1 or theirs != 1 for ours, theirs in pairs)


def _is_finite(mask: ir.Value) -> bool:
    where = made_by(mask, "Where")
    numbers = [scalar(item) for item in operands(where)[1:]] if where else [None]
    return all(number is not None and math.isfinite(number) for number in numbers)


def _fuse(last: ir.Node, found: Attention) -> None:
    add, heads = functools.partial(insert, last), found.query.sizes[1]
    qkv = [_joined(add, item) for item in (found.query, found.key, found.value)]
    inputs = _with_biases(add, qkv)
    if found.mask is not None:
        inputs += [None, _full_mask(add, found)]
    fused = add("MultiHeadAttention", *inputs, domain=DOMAIN, num_heads=heads, scale=found.scale)
    result = add("Reshape", fused, [0, 0, heads, found.value.sizes[3]])
    old, users = last.outputs[0], last.outputs[0].consumers()
    back = users[0] if len(users) == 1 and not old.is_graph_output() else None
    if is_op(back, "Transpose") and attribute(back, "perm") == HEADS_FIRST:
        substitute(back.outputs[0], result)
    else:
        substitute(old, add("Transpose", result, perm=HEADS_FIRST))


def _joined(add: Insert, operand: Operand) -> ir.Value:
    """Return the operand as (batch, tokens, heads * features), as it often was to begin with."""
    batch, heads, tokens, features = operand.sizes
    split = made_by(operand.value, "Reshape")
    if split and sizes_of(operands(split)[0]) == [batch, tokens, heads * features]:
        return operands(split)[0]
    return add("Reshape", operand.value, [0, 0, heads * features])


def _with_biases(add: Insert, qkv: list[Any]) -> list[Any]:
    """The kernel adds the projections' biases while it transposes them."""
    pairs = []
    for operand in qkv:
        node = made_by(operand, "Add", alone=True)
        sizes = sizes_of(operand) or []
        for product, bias in itertools.permutations(operands(node)) if node else ():
            if bias.is_initializer() and sizes_of(bias) == sizes[2:] and sizes_of(product) == sizes:
                pairs.append((product, bias))
    if len(pairs) != len(qkv):
        return [*qkv, None]
    products, biases = zip(*pairs, strict=True)
    return [*products, add("Concat", *biases, axis=0)]


def _full_mask(add: Insert, found: Attention) -> ir.Value | None:
    """The kernel broadcasts a mask over batch and heads, and not over tokens."""
    sizes = sizes_of(found.mask) or []
    if sizes[2:] == [found.query.sizes[2], found.key.sizes[2]]:
        return found.mask
    lengths = [add("Shape", item.value, start=1, end=2) for item in (found.query, found.key)]
    return add("Expand", found.mask, add("Concat", [1, 1], *lengths, axis=0))
