"""Non-maximum suppression that keeps ONNX's boxes, in ONNX's order, for any scores and count.

TensorRT's drops scores at or below 0 unless it has a threshold, takes equal scores in any order,
and sees only the 5,000 best candidates.
"""

from __future__ import annotations

import math

import torch

from mmrewrite.backends.tensorrt.rules.topk import largest_size, mark_within_limits, top_indices
from mmrewrite.backends.tensorrt.support import MOST_BOXES
from mmrewrite.onnx.builder import (
    Size,
    Value,
    arange,
    cat,
    constant,
    loop,
    maximum,
    minimum,
    stack,
    where,
)
from mmrewrite.onnx.builder.replacement import NodeBuilder
from mmrewrite.onnx.graphs import attribute
from mmrewrite.rules.graph import node_rule


@node_rule("NonMaxSuppression", backend="tensorrt", order=880)
def suppress_by_rank(g: NodeBuilder, boxes: Value, scores: Value, *limits: Value | None) -> Value:
    """List the candidates best first, and let their places stand for their scores.

    A candidate is a box in a group, and a group is one class of one image.
    """
    most, iou, floor = (*limits, None, None, None)[:3]
    most = constant([0]) if most is None else most
    iou = constant([0.0], torch.float32) if iou is None else iou
    boxes, scores = (x if x.ndim else x.shaped([None] * 3) for x in (boxes, scores))
    bound = math.prod(max(largest_size(g, scores, dim), 1) for dim in range(3))
    images, classes, count = (maximum(size, 1) for size in scores.shape)
    flat = scores.flatten()
    ids = arange(flat.size(0)) if floor is None else (flat > floor.reshape()).nonzero().squeeze(0)
    ids = ids.take(0, top_indices(flat.take(0, ids), ids.size(0), 0, True, bound))
    groups, box = ids / count, ids % count
    listed = boxes.flatten(0, 1).take(0, groups / classes * count + box)
    corners = _corners(listed, attribute(g.replaced, "center_point_box", 0))

    kept = _among_the_best(
        g, corners, groups, images * classes, int(min(bound, MOST_BOXES)), most, iou
    )
    if bound > MOST_BOXES:
        kept = _among_all(kept, corners, groups, most.reshape(), iou.reshape())
    if scores.dims[:2] != (1, 1):
        key = groups.take(0, kept) * ids.size(0) + kept
        kept = kept.take(0, top_indices(key, key.size(0), 0, False, bound))
    return stack([groups / classes, groups % classes, box], 1).take(0, kept)


def _corners(boxes: Value, has_centres: bool) -> Value:
    """Return each box as its lower corner and then its upper one."""
    a, b = boxes.slice(1, 0, 2), boxes.slice(1, 2)
    return cat([a - b / 2, a + b / 2] if has_centres else [minimum(a, b), maximum(a, b)], 1)


def _among_the_best(
    g: NodeBuilder, corners: Value, groups: Value, group_count: Size, size: int, *limits: Value
) -> Value:
    """Run TensorRT's own operator on the first `size` candidates, and return the places kept."""
    corners, groups = (x.pad(0, 0, size, -1).slice(0, 0, size) for x in (corners, groups))
    ranks = (size - arange(size)).to(torch.float32)
    table = where(arange(group_count).unsqueeze(1) == groups, ranks, 0)
    inputs = corners.unsqueeze(0), table.unsqueeze(0), *limits, constant([0.5], torch.float32)
    kept = g.op("NonMaxSuppression", *inputs, dtype=torch.int64, ndim=2)
    return mark_within_limits(kept).take(1, 2)


def _among_all(kept: Value, corners: Value, groups: Value, most: Value, iou: Value) -> Value:
    """Return `kept`, or on a call with too many candidates, suppress anew with a step for each box.

    No shape in the loop changes from step to step, as TensorRT demands.
    """
    count = groups.size(0)
    has_many = (most > 0) & (constant(count) > MOST_BOXES)
    corners, groups = corners.pad(0, 0, 1), groups.pad(0, 0, 1, -1)  # so that none is empty
    low, high = corners.slice(1, 0, 2), corners.slice(1, 2)
    areas, ranks = _area(high - low), count - arange(count + 1)

    def keep_best(_: Value, alive: Value, flags: Value, room: Value) -> list[Value]:
        """`alive` has the rank of each candidate that is undecided, and 0 for the others."""
        best = count - alive.amax()
        sides = minimum(high, high.take(0, best)) - maximum(low, low.take(0, best))
        shared = _area(maximum(sides, 0))
        overlaps = shared / (areas.take(0, best) + areas - shared) > iou
        is_best, is_rival = ranks == count - best, groups == groups.take(0, best)
        room = room - is_rival.long()
        is_out = is_best | (is_rival & overlaps) | (room <= 0)
        return [where(is_out, 0, alive), where(is_best, 1, flags), room]

    flags = constant(0).expand_as(groups).scatter(0, kept, (~has_many).long())
    state = ranks, flags, most.expand_as(groups)
    steps = has_many.long() * count
    flags = loop(steps, keep_best, *state, until=lambda alive, *_: alive.amax() == 0)[1]
    return flags.nonzero().squeeze(0)


def _area(sides: Value) -> Value:
    return sides.take(1, 0) * sides.take(1, 1)
