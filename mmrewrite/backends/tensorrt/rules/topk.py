"""Keep every TopK to a k from 1 to 3840, along one of the last four axes."""

from __future__ import annotations

import math
import re

import torch

from mmrewrite.backends.tensorrt.support import LARGEST_K, WITHIN_LIMITS, topk_fits
from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.builder import Size, Value, constant, loop, maximum, minimum, where
from mmrewrite.onnx.builder.replacement import NodeBuilder
from mmrewrite.onnx.builder.value import emit, sizes
from mmrewrite.onnx.graphs import attribute, find_nodes, made_by, operands, scalar
from mmrewrite.rules.graph import node_rule
from mmrewrite.rules.operators.common import positions

_UNROLLED = 8  # more pieces than this are taken in a Loop
_RANGES = "pkg.torch.export.ExportedProgram.range_constraints"  # such as "{s7: VR[1, 100]}"


@node_rule("TopK", backend="tensorrt", order=885)
def topk_in_pieces(g: NodeBuilder, x: Value, k: Value) -> list[Value] | None:
    """top(a + b) = top(a), then top(b) of the rest."""
    if topk_fits(g.replaced) or not x.ndim:
        return None
    dim, fixed = attribute(g.replaced, "axis", -1) % x.ndim, scalar(k.onnx)
    count = k.reshape() if fixed is None else int(fixed)
    bound = min(_largest_value(k.onnx), largest_size(g, x, dim))
    index = top_indices(x, count, dim, attribute(g.replaced, "largest", 1), bound)
    return [x.gather(dim, index), index]


def top_indices(x: Value, k: Size, dim: int, largest: bool, bound: float) -> Value:
    """Return the indices of a sorted TopK, for any `k` from 0 to `bound`, which may be infinite."""
    if dim < x.ndim - 4:
        return top_indices(x.movedim(dim, -1), k, x.ndim - 1, largest, bound).movedim(-1, dim)
    if x.dtype.is_floating_point:
        # From float32, as its parser clamps a float64 constant.
        infinity = constant(math.inf, torch.float32).to(x.dtype)
        x, worst = where(x.isnan(), infinity, x), -infinity if largest else infinity
    else:
        worst = constant(torch.iinfo(x.dtype).min if largest else torch.iinfo(x.dtype).max, x.dtype)
    keys = x.pad(dim, 0, 1, worst)  # so that even an empty axis has a first element
    if bound <= LARGEST_K:
        return _topk(keys, maximum(k, 1), dim, largest).slice(dim, 0, k)
    return _in_pieces(keys, k, dim, largest, worst).slice(dim, 0, k)


def _in_pieces(keys: Value, k: Size, dim: int, largest: bool, worst: Value) -> Value:
    """What is taken gets the worst key, so those that had it to begin with are placed apart."""
    piece = minimum(maximum(k, 1), LARGEST_K)

    def take(step: Size, rest: Value, order: Value) -> list[Value]:
        index = _topk(rest, piece, dim, largest)
        places = (positions(index, dim) + step * piece).expand_as(index)
        return [rest.scatter(dim, index, worst), order.scatter(dim, places, index)]

    state = [keys, constant(0).expand_as(keys).pad(dim, 0, piece)]
    steps = (k + piece - 1) // piece
    if isinstance(steps, int) and steps <= _UNROLLED:
        for step in range(steps):
            state = take(step, *state)
    else:
        state = loop(steps, take, *state)
    is_worst, size = keys == worst, keys.size(dim)
    seen = is_worst.long().cumsum(dim)
    places = where(is_worst, seen - seen.slice(dim, -1) + (size - 1), size)
    return state[1].scatter(dim, places, positions(keys, dim).expand_as(keys))


def _topk(x: Value, k: Size, dim: int, largest: bool) -> Value:
    index: Value = emit(
        "TopK", x, sizes([k]), axis=dim, largest=largest, dtype=[x.dtype, torch.int64]
    )[1]
    return mark_within_limits(index)


def mark_within_limits(result: Value) -> Value:
    """Record that the node of `result` keeps to TensorRT's limits at every call, and return it."""
    result.onnx.producer().metadata_props[WITHIN_LIMITS] = "1"
    return result


def _largest_value(count: ir.Value) -> float:
    """An upper bound on a count, as `min(1000, n)` has."""
    if (fixed := scalar(count)) is not None:
        return fixed
    if node := made_by(count, "Min"):
        return min(map(_largest_value, operands(node)))
    node = made_by(count, "Reshape", "Squeeze", "Unsqueeze", "Identity")
    return _largest_value(operands(node)[0]) if node else math.inf


def largest_size(g: NodeBuilder, x: Value, dim: int) -> float:
    """An upper bound on a size: the size if it is fixed, or its axis's `max`, or infinity."""
    if (size := x.dims[dim]) is not None:
        return size
    graph = g.replaced.graph
    if x.onnx.shape is None or graph is None:
        return math.inf
    ranges = dict(re.findall(r"\b(s\d+): VR\[\d+, (\d+)\]", graph.metadata_props.get(_RANGES, "")))
    return float(ranges.get(x.onnx.shape[dim].value, math.inf))


@GRAPH_REWRITERS.register_pass("onnx", "tensorrt", order=900)
def sorted_topk(rewriter: GraphRewriter, model: ir.Model) -> int:
    """A sorted result is a right unsorted one, and TensorRT gives no other."""
    unsorted = [node for node in find_nodes(model, "TopK") if not attribute(node, "sorted", 1)]
    for node in unsorted:
        del node.attributes["sorted"]
    return len(unsorted)
