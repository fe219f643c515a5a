"""softmax(s * q @ k.T + mask) @ v  ->  MultiHeadAttention(q, k, v, mask)

The kernel spares the transposes into heads, the biases' additions and passes over the scores.
"""

from __future__ import annotations

import functools
import itertools
import math

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import insert, made_by, operands, scalar, sizes_of
from mmrewrite.rules.graph import CONTRIB
from mmrewrite.rules.graph.attention.matching import Attention, Declined, hand_over
from mmrewrite.rules.graph.attention.products import HEADS_FIRST


def fuse_multi_head(found: Attention) -> None:
    """Put the kernel in the place of an attention, or raise `Declined`."""
    last, mask = found.last, _mask_of(found)
    qkv = found.query, found.key, found.value
    if any(item.perm != HEADS_FIRST for item in qkv):
        raise Declined("query, key and value don't come by token, so the fused kernel is slower")
    if not _has_plain_heads(found):
        raise Declined("query, key and value are not known to share their batch size and heads")
    if mask is not None and not _mask_fits(found, mask):
        raise Declined("its mask is not known to fit the scores")
    if found.clears_nan and mask is not None and not _is_finite(mask):
        raise Declined("its mask may hide a whole row, for which the fused kernel gives NaN")
    heads, scale = found.query.sizes[1], found.scores.scale
    inputs = _with_biases(last, [item.joined(last, heads * item.sizes[3]) for item in qkv])
    inputs += [None, mask and _full_mask(found, mask)]
    fused = insert(
        last, "MultiHeadAttention", *inputs, domain=CONTRIB, num_heads=heads, scale=scale
    )
    hand_over(found, last.outputs[0], fused, heads, found.value.sizes[3])


def _mask_of(found: Attention) -> ir.Value | None:
    steps = found.scores.steps
    if found.scores.cap or [node.op_type for node, _ in steps] not in ([], ["Add"]):
        raise Declined("more is done to its scores than to add one mask")
    return steps[0][0].inputs[1 - steps[0][1]] if steps else None


def _has_plain_heads(found: Attention) -> bool:
    query, key, value = found.query.sizes, found.key.sizes, found.value.sizes
    if not (query and key and value) or not query[:2] == key[:2] == value[:2]:
        return False
    widths = (query[1], query[3], key[3], value[3])
    return all(isinstance(size, int) and size > 0 for size in widths) and query[3] == key[3]


def _mask_fits(found: Attention, mask: ir.Value) -> bool:
    """The mask must not be what gives the scores their size."""
    sizes = sizes_of(mask)
    scores = [*found.query.sizes[:3], found.key.sizes[2]]
    if sizes is None or len(sizes) > 4:
        return False
    pairs = zip(reversed(sizes), reversed(scores), strict=False)
    return all(ours == 1 or theirs != 1 for ours, theirs in pairs)


def _is_finite(mask: ir.Value) -> bool:
    where = made_by(mask, "Where")
    numbers = [scalar(item) for item in operands(where)[1:]] if where else [None]
    return all(number is not None and math.isfinite(number) for number in numbers)


def _with_biases(anchor: ir.Node, qkv: list[ir.Value]) -> list[ir.Value | None]:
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
    return [*products, insert(anchor, "Concat", *biases, axis=0)]


def _full_mask(found: Attention, mask: ir.Value) -> ir.Value:
    """The kernel broadcasts a mask over batch and heads, and not over tokens."""
    sizes = sizes_of(mask) or []
    if sizes[2:] == [found.query.sizes[2], found.key.sizes[2]]:
        return mask
    add = functools.partial(insert, found.last)
    lengths = [add("Shape", item.value, start=1, end=2) for item in (found.query, found.key)]
    return add("Expand", mask, add("Concat", [1, 1], *lengths, axis=0))
