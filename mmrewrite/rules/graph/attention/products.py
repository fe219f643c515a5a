"""Attention's two products, by MatMul or Einsum, and their operands as tensors of four axes.

Scores may also have three axes, with batch and heads in one, or five, with heads in groups.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import attribute, insert, is_op, made_by, operands, sizes_of

HEADS_FIRST = (0, 2, 1, 3)
AS_IT_IS = (0, 1, 2, 3)

Order = tuple[int, ...]


@dataclass
class Operand:
    """`value` transposed by `perm` is (batch, heads, tokens, features)."""

    value: ir.Value
    perm: Order = AS_IT_IS

    @property
    def sizes(self) -> list[Any]:
        sizes = sizes_of(self.value) or []
        return [sizes[axis] for axis in self.perm] if len(sizes) == len(self.perm) else []

    def then(self, perm: Order) -> Operand:
        return Operand(self.value, tuple(self.perm[axis] for axis in perm))

    def transposed(self, anchor: ir.Node) -> ir.Value:
        is_in_order = self.perm == tuple(sorted(self.perm))
        return (
            self.value if is_in_order else insert(anchor, "Transpose", self.value, perm=self.perm)
        )

    def joined(self, anchor: ir.Node, width: int) -> ir.Value:
        """Return it as (batch, tokens, heads * features), as it often was to begin with."""
        by_token = self.then(HEADS_FIRST)
        value = by_token.transposed(anchor)
        split = made_by(value, "Reshape")
        if split and sizes_of(split.inputs[0]) == [*self.sizes[::2], width]:
            return operands(split)[0]
        joined = insert(anchor, "Reshape", value, [0, 0, width])
        return _declared(joined, *by_token.dimensions[:2], width) if self.sizes else joined

    @property
    def dimensions(self) -> list[int | ir.SymbolicDim]:
        """The sizes as the graph declares them, which arithmetic works on."""
        shape = list(self.value.shape or ())
        return [shape[axis] for axis in self.perm]


@dataclass
class Product:
    """`left @ right`, transposed by `perm`. `right` may lack the axis of a group's heads."""

    left: Operand
    right: Operand
    perm: Order

    @property
    def rank(self) -> int:
        return len(self.perm)


def read_product(node: ir.Node, left_as_is: bool) -> Product | None:
    """`left_as_is`: the axes follow the left operand's, and not the result's."""
    if is_op(node, "MatMul"):
        a, b = operands(node)
        ranks = {len(each.shape) for each in (a, b) if each.shape is not None} or {4}
        order = tuple(range(max(ranks)))
        is_plain = len(ranks) == 1 and 3 <= len(order) <= 5
        return Product(Operand(a, order), Operand(b, order), order) if is_plain else None
    equation = attribute(node, "equation", "") if is_op(node, "Einsum") else ""
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    if len(terms) != 3 or any(len(set(term)) != len(term) or not term.isalpha() for term in terms):
        return None
    first, second, result = terms
    inner, outer = ("".join(set(x) - set(y)) for x, y in ((first, result), (result, first)))
    if len(inner) != 1 or len(outer) != 1 or not 3 <= len(result) <= 5:
        return None
    rows = (first if left_as_is else result)[:-1]
    batch = rows[:-1] if len(second) == len(first) else rows[:2]
    wanted = rows + inner, batch + inner + outer, rows + outer
    if any(sorted(term) != sorted(order) for term, order in zip(terms, wanted, strict=True)):
        return None
    if len(second) != len(first) and len(first) != 5:
        return None
    a, b = operands(node)
    left, right = tuple(map(first.index, wanted[0])), tuple(map(second.index, wanted[1]))
    return Product(Operand(a, left), Operand(b, right), tuple(map(wanted[2].index, result)))


def with_four_axes(anchor: ir.Node, qkv: list[Operand]) -> list[Operand] | None:
    """Add nodes that reshape query, key and value, for a fused kernel to use if there is one."""
    for sizes in (each.sizes for each in qkv):
        is_fixed = sizes and all(isinstance(size, int) for size in (*sizes[1:-2], sizes[-1]))
        if not is_fixed or sizes[:-2][:2] != qkv[0].sizes[:-2][:2]:
            return None
    if len(qkv[0].perm) == 3:
        batch, heads = _batch_and_heads(qkv[0])
    reshaped = []
    for each in qkv:
        *leading, tokens, size = each.dimensions
        value = each.transposed(anchor)
        if len(leading) == 1:
            value, shape = insert(anchor, "Unsqueeze", value, [1]), [-1, heads, 0, 0]
        else:
            batch, heads = leading[0], int(np.prod(each.sizes[1:-2]))
            shape = [0, heads, -1, each.sizes[-1]]
        value = _declared(insert(anchor, "Reshape", value, shape), batch, heads, tokens, size)
        reshaped.append(Operand(value))
    return reshaped


def _batch_and_heads(query: Operand) -> tuple[int | ir.SymbolicDim, int]:
    """Split the first of three axes as it was before a reshape, or else into heads of one."""
    merged, node = query.dimensions[0], made_by(query.value, "Reshape")
    before = list(operands(node)[0].shape or ()) if node else []
    with contextlib.suppress(ValueError):  # for a size that is no formula
        if len(before) == 4 and isinstance(before[1], int) and before[0] * before[1] == merged:
            return before[0], before[1]
    return merged, 1


def _declared(value: ir.Value, *sizes: int | ir.SymbolicDim) -> ir.Value:
    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(sizes)
    return value
