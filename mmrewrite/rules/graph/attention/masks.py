"""Find out what a mask hides, by working it out at several sizes and on all kinds of data.

Whatever the mask takes from the data, such as padding or a comparison of positions, stands for any
pattern of zeros and ones. So a mask that lets some data show a later token is seen to do so.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import is_op, made_by, only_user, operands, scalar
from mmrewrite.onnx.samples import (
    ARITHMETIC,
    LOGIC,
    MOVES,
    PICKS,
    NotSampled,
    Sample,
    is_drawn,
    sources,
)
from mmrewrite.rules.graph.attention.matching import HIDING, Attention, Declined
from mmrewrite.rules.graph.attention.products import AS_IT_IS

ABSORBING = -1e30  # no score makes a difference to a sum with this
_FAR_BELOW = -1e9  # no score makes up for this
_RANDOM_DRAWS = 3
_MOST_AT_FIRST, _MOST_LATER = 2**24, 2**22  # elements of a mask that is worked out

Case = tuple[Sample, tuple[int, ...]]  # with the shape of the scores in it


@dataclass
class Mask:
    """What is known of a mask that hides the future.

    A key is hidden where the mask is at most `limit`. `window` is the most tokens that one sees,
    with itself. A row with nothing to see is `"absent"`, `"zeroed"` afterwards, or `"spread"` over
    the hidden keys. `explains_factor` if the `row_factor` does no more than zero such rows.
    """

    limit: float
    window: int | None
    empty_rows: str
    explains_factor: bool


@dataclass
class _Trial:
    bias: np.ndarray  # (batch, heads, tokens, keys)
    kept: np.ndarray | None  # the factor of the result

    def seen(self, limit: float) -> np.ndarray:
        return ~(self.bias <= limit)


def row_factor(found: Attention) -> tuple[ir.Node, ir.Value] | None:
    """Return the node that may turn rows of the result into zeros, and what it goes by."""
    result = found.last.outputs[0]
    node = only_user(result) if found.result_perm == AS_IT_IS else None
    if is_op(node, "Mul"):
        return node, operands(node)[node.inputs[0] is result]
    if is_op(node, "Where") and node.inputs[1] is result and scalar(node.inputs[2]) == 0:
        return node, operands(node)[0]
    return None


def read_mask(found: Attention, cases: Sequence[Case]) -> Mask:
    """Raise `Declined` unless the mask hides the future."""
    steps, factor = found.scores.steps, row_factor(found)
    parts = [x for node, i in steps for x in operands(node) if x is not node.inputs[i]]
    leaves = Leaves()
    free = leaves.of(*parts)
    kept = factor[1] if factor and leaves.is_made_of(factor[1], free) else None
    by_case = []
    for index, (sample, shape) in enumerate(cases):
        sizes = [shape[2:], *(sample.sizes(each.shape) or () for each in parts)]
        is_small = max(map(math.prod, sizes)) <= (_MOST_LATER if index else _MOST_AT_FIRST)
        by_case.append(list(_trials(found, sample, shape, free, kept)) if is_small else [])
        if not by_case[0]:
            raise Declined("its mask is too large to study, or not known to fit the scores")
        for trial in by_case[-1]:  # an encoder's mask is not worth the larger cases
            _reach(trial.seen(HIDING))
    trials = [trial for each in by_case for trial in each]

    may_be_empty = bool(free) or not all(each.seen(HIDING).any(-1).all() for each in trials)
    limit = ABSORBING if may_be_empty else _FAR_BELOW
    if not any(node.op_type in ("Add", "Sub") for node, _ in steps):
        limit = HIDING
    if max(found.scores.fills, default=limit) > limit:
        raise Declined("its mask is filled with too small a number to outweigh what is added")
    reaches = [max(_reach(each.seen(limit)) for each in case) for case in by_case if case]
    is_bounded = len(reaches) > 1 and 0 < reaches[-1] == reaches[-2] == max(reaches)
    window = reaches[-1] if is_bounded else None
    rows = [(each.kept, each.seen(limit).any(-1, keepdims=True)) for each in trials]
    agrees = all(kept is not None and (kept == sees).all() for kept, sees in rows)
    if not may_be_empty:
        return Mask(limit, window, "absent", agrees)
    is_zeroed = agrees and not all(sees.all() for _, sees in rows)
    return Mask(limit, window, "zeroed" if is_zeroed else "spread", is_zeroed)


def _reach(seen: np.ndarray) -> int:
    """Return how many tokens back the furthest key is seen, counting the query's own."""
    tokens, keys = seen.shape[2:]
    distance = np.arange(keys - tokens, keys)[:, None] - np.arange(keys)
    distances = distance[seen.any((0, 1))]
    if distances.min(initial=0) < 0:
        raise Declined("its mask is not known to hide later tokens")
    return int(distances.max(initial=-1)) + 1


def _trials(
    found: Attention,
    sample: Sample,
    shape: tuple[int, ...],
    free: Sequence[ir.Value],
    kept: ir.Value | None,
) -> Iterator[_Trial]:
    """Yield nothing at sizes where the mask fails or doesn't fit, as beyond a buffer's end."""
    steps = found.scores.steps
    try:
        for fill in [0, 1, *[None] * _RANDOM_DRAWS] if free else [None]:
            known = {value: _bits(sample, value, fill) for value in free}
            bias = np.zeros((), np.float32)
            if steps:
                known[operands(steps[0][0])[steps[0][1]]] = bias
                bias = sample.evaluate(steps[-1][0].outputs[0], known)
            if found.rank != 4:
                bias = np.array(bias, ndmin=found.rank)
                bias = bias.squeeze(1) if found.rank == 5 else bias[:, None]
            factor = None if kept is None else sample.evaluate(kept, known)
            if np.broadcast_shapes(bias.shape, shape) != shape:
                return
            bias = np.broadcast_to(bias, np.broadcast_shapes(bias.shape, (1, 1, *shape[2:])))
            fits = factor is not None and np.broadcast_shapes(factor.shape, (*shape[:3], 1))
            yield _Trial(bias, factor if fits == (*shape[:3], 1) else None)
    except (NotSampled, ValueError):
        return


def _bits(sample: Sample, value: ir.Value, fill: int | None) -> np.ndarray:
    drawn = sample.draw(value)
    bits = drawn > 1.5 if drawn.dtype.kind == "f" else drawn
    return (bits if fill is None else np.full(drawn.shape, fill)).astype(drawn.dtype)


class Leaves:
    """Finds the values where the data enters a mask."""

    def __init__(self) -> None:
        self._has_data: dict[ir.Value, bool] = {}

    def of(self, *values: ir.Value) -> list[ir.Value]:
        found: list[ir.Value] = []
        for value in filter(self.has_data, values):
            found += self.of(*sources(value)) if self._is_logic(value) else [value]
        return list(dict.fromkeys(found))

    def is_made_of(self, value: ir.Value, leaves: Sequence[ir.Value]) -> bool:
        """Whether `value` takes nothing from the data but `leaves`."""
        if value in leaves or not self.has_data(value):
            return True
        is_rows = made_by(value, "ReduceMax", "Less", "Equal") or self._is_logic(value)
        return bool(is_rows) and all(self.is_made_of(each, leaves) for each in sources(value))

    def has_data(self, value: ir.Value) -> bool:
        if value not in self._has_data:
            self._has_data[value] = is_drawn(value) or any(map(self.has_data, sources(value)))
        return self._has_data[value]

    def _is_logic(self, value: ir.Value) -> bool:
        """Whether zeros and ones before this value's node give all that any data could."""
        if node := made_by(value, *MOVES, *PICKS, "Trilu"):
            return not any(map(self.has_data, operands(node)[1:]))
        if node := made_by(value, "If", "ScatterND"):
            return not self.has_data(operands(node)[node.op_type == "ScatterND"])
        if node := made_by(value, "Equal", "Greater", "Less"):
            numbers = {scalar(each) for each in node.inputs}
            is_product = any(made_by(each, "Mul") for each in node.inputs)  # as of two masks
            return 0 in numbers and (is_product or node.op_type == "Equal")
        return made_by(value, *LOGIC, *ARITHMETIC, "Concat") is not None
