"""Recognize a rotary embedding by what it does: (x1 + i x2) * (cos + i sin) for pairs of features.

The tables stay the model's own, so it doesn't matter how they are scaled or where positions come
from.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import made_by, operands, sizes_of
from mmrewrite.onnx.samples import MOVES, Sample
from mmrewrite.rules.graph.attention.heads import earliest, moves_before
from mmrewrite.rules.graph.attention.matching import Declined
from mmrewrite.rules.graph.attention.products import HEADS_FIRST, Operand

WIDTH_STEP = 16  # of the heads and of their rotated part, for the kernel
_MAX_DEPTH = 14
_LINEAR = (*MOVES, "Slice", "Split", "Gather", "Concat", "Neg", "Add", "Sub", "Mul")


@dataclass(frozen=True)
class Table:
    """Cosines or sines: `sign * value.reshape(-1, width)[:, start:stop:step]`, a row a token."""

    value: ir.Value
    has_batch: bool
    width: int
    columns: tuple[int, int, int]
    sign: int


@dataclass
class Rotary:
    """The query and key before they were turned, and how they are."""

    query: Operand
    key: Operand
    cos: Table
    sin: Table
    interleaved: bool


@dataclass
class _Region:
    """The nodes that multiply `source` by tables, with what went in and came out in a sample."""

    source: Operand
    tables: dict[ir.Value, int]  # each with the rank of what it multiplies
    before: np.ndarray
    after: np.ndarray


def find_rotary(sample: Sample, query: Operand, key: Operand) -> Rotary | None:
    """Return the rotation that gave the query and the key, or None if they met no table.

    Raises `Declined` if they did, and the kernel can't do the same.
    """
    by_size = _region(
        sample, query, lambda a, b: math.prod(sample.shape(a)) < math.prod(sample.shape(b))
    )
    if by_size is None or not any(map(_varies, by_size.tables)):
        return None
    roots = set(map(_root, by_size.tables))
    alike = _region(sample, key, lambda a, b: _root(a) in roots)
    if alike is None or set(map(_root, alike.tables)) != roots:
        raise Declined("query and key are not multiplied by the same tables")
    before = np.concatenate([by_size.before, alike.before], 1)
    after = np.concatenate([by_size.after, alike.after], 1)
    size = before.shape[3]
    widths = range(size, 0, -WIDTH_STEP) if size % WIDTH_STEP == 0 else ()
    for width, interleaved in itertools.product(widths, (False, True)):
        if not np.array_equal(before[..., width:], after[..., width:]):
            continue
        turn = _pairs(after[..., :width], interleaved) / _pairs(before[..., :width], interleaved)
        cos, sin = (next(_tables(sample, by_size, part), None) for part in (turn.real, turn.imag))
        if cos and sin and cos.has_batch == sin.has_batch and np.abs(turn.imag).max() > 1e-2:
            sources = (earliest(sample, each.source) for each in (by_size, alike))
            return Rotary(next(sources), next(sources), cos, sin, interleaved)
    raise Declined(f"it is no rotation of pairs among a multiple of {WIDTH_STEP} features")


def _varies(table: ir.Value) -> bool:
    """A norm's weight and a scale are the same for all tokens."""
    return table.shape is None or len(table.shape) > 1


def _root(table: ir.Value) -> ir.Value:
    """Return what a table is cut from."""
    value = moves_before(table)[-1]
    node = made_by(value, "Slice", "Split")
    return _root(operands(node)[0]) if node else value


def _pairs(x: np.ndarray, interleaved: bool) -> np.ndarray:
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else np.split(x, 2, -1)
    return first + 1j * second


def _tables(sample: Sample, region: _Region, wanted: np.ndarray) -> Iterator[Table]:
    """Yield the ways to read `wanted`, for every head, from one of the region's tables."""
    batch, _, tokens, half = wanted.shape
    if not np.allclose(wanted, wanted[:, :1], rtol=1e-5, atol=1e-5):
        return
    parts = [(0, half, 1), (half, 2 * half, 1), (0, 2 * half, 2), (1, 2 * half, 2)]
    for value, rank in region.tables.items():
        array = sample.evaluate(value)
        has_batch = array.ndim == rank and len(array) == batch > 1
        if array.size % (tokens * batch**has_batch):
            continue
        rows = array.reshape(batch**has_batch, tokens, -1)
        for sign, columns in itertools.product((1, -1), parts):
            part = sign * rows[..., slice(*columns)]
            if part.shape[2] == half and np.allclose(part, wanted[:, 0], rtol=1e-5, atol=1e-5):
                yield Table(value, has_batch, rows.shape[2], columns, sign)


def _region(
    sample: Sample, result: Operand, is_table: Callable[[ir.Value, ir.Value], bool]
) -> _Region | None:
    """Go back to the nearest value of the result's size that all of it is made from by products."""
    walk, shape = _Walk(is_table), sample.shape(result.value)
    for value in walk.dominators(result.value, _MAX_DEPTH):
        tables = walk.tables_between(result.value, value)
        if not tables or sorted(sample.shape(value)) != sorted(shape):
            continue
        is_same = sample.shape(value) == shape
        source = (
            Operand(value, result.perm)
            if is_same
            else Operand(value, result.perm).then(HEADS_FIRST)
        )
        known = {value: sample.draw(value)}
        before = known[value].transpose(source.perm)
        after = sample.evaluate(result.value, known).transpose(result.perm)
        return _Region(source, tables, before, after) if before.shape == after.shape else None
    return None


class _Walk:
    """Walks back through nodes that are linear in the data. `is_table(a, b)` reads `a * b`."""

    def __init__(self, is_table: Callable[[ir.Value, ir.Value], bool]):
        self.is_table = is_table

    def dominators(self, value: ir.Value, depth: int) -> list[ir.Value]:
        """List the values that every path to `value` goes through, from the nearest on."""
        paths = [self.dominators(each, depth - 1) for each in self._data(value)] if depth else []
        shared = [each for each in paths[0] if all(each in path for path in paths)] if paths else []
        return [value, *shared]

    def tables_between(self, value: ir.Value, source: ir.Value) -> dict[ir.Value, int]:
        tables: dict[ir.Value, int] = {}
        for data in self._data(value) if value is not source else ():
            tables |= self.tables_between(data, source)
            if product := made_by(value, "Mul"):
                tables[operands(product)[product.inputs[0] is data]] = len(value.shape or ())
        return tables

    def _data(self, value: ir.Value) -> list[ir.Value]:
        node = made_by(value, *_LINEAR)
        if node is None:
            return []
        inputs = operands(node)
        if node.op_type == "Mul":
            return [b for a, b in itertools.permutations(inputs) if self.is_table(a, b)][:1]
        if node.op_type in ("Slice", "Split", "Gather") and _lengths(value) != _lengths(inputs[0]):
            return []  # it may leave tokens out only beyond the sample's sizes
        return inputs if node.op_type in ("Concat", "Add", "Sub") else inputs[:1]


def _lengths(value: ir.Value) -> list[object]:
    sizes = sizes_of(value)
    return [value] if sizes is None else [size for size in sizes if not isinstance(size, int)]
