"""How far a condition in a captured program is from coming out the other way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from mmrewrite.capture.control_flow.subgraphs.flow_operators import IF
from mmrewrite.checking.dictionary import COMPARISONS

# The values of each graph's nodes, as it last ran.
Values = Mapping[Graph, Mapping[Node, Any]]

_SAME_TRUTH = (
    *("item", "local_scalar_dense", "is_nonzero", "to", "to_copy", "scalar_tensor"),
    *("reshape", "view", "squeeze", "clone", "detach", "contiguous"),
)


def is_branch(node: Node) -> bool:
    return node.target is IF or node.target is torch.ops.higher_order.cond


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0].strip("_")


def value_of(argument: Any, values: Values) -> Any:
    return values[argument.graph][argument] if isinstance(argument, Node) else argument


def branch_distance(condition: Any, wanted: bool, values: Values) -> torch.Tensor:
    """For each element of a condition, how far it is from being `wanted`: 0 if it is."""
    misses = (_tensor(condition, values).bool() != wanted).double()
    if not isinstance(condition, Node) or condition.op != "call_function" or not condition.args:
        return misses
    arguments: Sequence[Any] = condition.args
    name, (first, *rest) = name_of(condition), arguments
    if name == "getitem" and is_branch(first) and misses.numel() == 1:
        return misses * _through_branch(first, rest[0], wanted, values).sum()
    if _is_truth(first, values):
        if name.endswith("not"):
            return branch_distance(first, not wanted, values)
        if name in _SAME_TRUTH or (name == "ne" and rest == [0]):
            return branch_distance(first, wanted, values).reshape(misses.shape)
        if name in ("any", "all") and misses.numel() == 1:
            gaps = branch_distance(first, wanted, values)
            is_one_enough = (name == "any") == wanted and gaps.numel()
            return (gaps.min() if is_one_enough else gaps.sum()).reshape(misses.shape)
        if (word := name.rpartition("_")[2]) in ("and", "or"):
            a, b = (branch_distance(term, wanted, values) for term in (first, rest[0]))
            return torch.minimum(a, b) if (word == "or") == wanted else a + b
    if name in COMPARISONS and name != ("ne" if wanted else "eq"):
        a, b = (_tensor(term, values).double() for term in (first, rest[0]))
        return misses * ((a - b).abs() + 1e-9)
    return misses


def _through_branch(branch: Node, output: int, wanted: bool, values: Values) -> torch.Tensor:
    """`a and b` is a branch on `a`. The side that ran either computed `b`, or cut it short."""
    taken = bool(value_of(branch.args[0], values))
    graph = value_of(branch.args[1 if taken else 2], values).graph
    if graph in values and any(name_of(node) in COMPARISONS for node in graph.nodes):
        return branch_distance(graph.output_node().args[0][output], wanted, values)
    return branch_distance(branch.args[0], not taken, values)


def _is_truth(argument: Any, values: Values) -> bool:
    value = value_of(argument, values) if isinstance(argument, Node) else None
    return isinstance(value, bool) or getattr(value, "dtype", None) is torch.bool


def _tensor(argument: Any, values: Values) -> torch.Tensor:
    return torch.as_tensor(value_of(argument, values)).cpu()
