"""Follow a query, key or value back through whatever only moves its heads about or repeats them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import attribute, made_by, operands
from mmrewrite.onnx.samples import MOVES, Sample
from mmrewrite.rules.graph.attention.matching import Declined
from mmrewrite.rules.graph.attention.products import HEADS_FIRST, Operand

_ORDERS = [HEADS_FIRST, *itertools.permutations(range(4))]


@dataclass
class Heads:
    """The new tokens' keys or values, and if there is a cache, what it holds before and after."""

    new: Operand
    past: Operand | None = None
    present: Operand | None = None


def moves_before(value: ir.Value) -> list[ir.Value]:
    """List `value` and those that it is made from by moving elements, the earliest last."""
    node = made_by(value, *MOVES)
    return [value, *moves_before(operands(node)[0])] if node else [value]


def cached_length(operand: Operand) -> int | ir.SymbolicDim | None:
    """Return the length of what the operand's tokens are appended to, if they seem to be."""
    node = made_by(moves_before(operand.value)[-1], "Concat")
    shapes = [value.shape for value in operands(node)] if node else []
    if node is None or len(shapes) != 2 or shapes[0] is None or len(shapes[0]) != 4:
        return None
    axis = attribute(node, "axis")
    is_input = moves_before(operands(node)[0])[-1].is_graph_input()
    return shapes[0][axis] if is_input or axis % 4 != 3 else None


def earliest(sample: Sample, operand: Operand, repeats: bool = False) -> Operand:
    """Return the first value with the operand's heads. `repeats`: each may stand for several."""
    chain = moves_before(operand.value)
    known = {chain[-1]: sample.draw(chain[-1])}
    wanted = sample.evaluate(operand.value, known)
    if wanted.ndim != 4:
        raise Declined("query, key and value don't have four axes")
    wanted = wanted.transpose(operand.perm)
    for value, order in itertools.product(reversed(chain), _ORDERS):
        if known[value].ndim == 4 and _holds(known[value].transpose(order), wanted, repeats):
            return Operand(value, order)
    return operand


def _holds(heads: np.ndarray, wanted: np.ndarray, repeats: bool) -> bool:
    if heads.shape[2:] != wanted.shape[2:] or not heads.size:
        return False
    count = wanted.shape[1] // heads.shape[1] if repeats else 1
    return np.array_equal(heads.repeat(count, 1), wanted)


def read_heads(sample: Sample, operand: Operand) -> Heads:
    """Take keys or values apart into the cache's and the new ones."""
    whole = earliest(sample, operand, repeats=True)
    node = made_by(whole.value, "Concat")
    if node is None or len(node.inputs) != 2 or attribute(node, "axis") % 4 != whole.perm[2]:
        return Heads(whole)
    past, new = (Operand(value, whole.perm) for value in operands(node))
    return Heads(earliest(sample, new), past, whole)
