"""Tensors that are one in Python on some paths, and two in the graph that joins those paths.

That is harmless until one is written to in place and the other is read afterwards.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from mmrewrite.capture.control_flow.subgraphs.flow_operators import IF
from mmrewrite.torch_compat.operators import written_arguments
from mmrewrite.torch_compat.tracing import storage_of

Storage = int | None


def written_by(node: Node) -> list[Node]:
    """Return the arguments that a node writes to in place."""
    return written_arguments(node.target, node.args, node.kwargs)


class Aliases:
    """Records which results of an If or Loop are copies of which tensors."""

    def __init__(self) -> None:
        self._partners: dict[Storage, set[Storage]] = defaultdict(set)
        self._pairs: dict[Node, set[tuple[Storage, Storage]]] = defaultdict(set)
        self._sides: dict[Node, dict[object, object]] = defaultdict(dict)
        self._kept: list[Any] = []  # so that no storage's address is used again

    def place(self, nodes: Iterable[Node], fork: object, side: object) -> None:
        """Record that `nodes` never run together with those of another side of `fork`."""
        for node in nodes:
            self._sides[node][fork] = side

    def add(
        self,
        start: Node,
        paths: Sequence[Sequence[Any]],
        results: Sequence[torch.Tensor],
        without: Collection[Storage] = (),
    ) -> None:
        """From `start` on, each result is a copy of its source on one of `paths`."""
        self._kept.append((paths, results))
        pairs: set[tuple[Storage, Storage]] = set()
        for sources in paths:
            copies = [
                (storage_of(result), storage, {storage, *self._partners[storage]})
                for source, result in zip(sources, results, strict=False)
                if (storage := storage_of(source))
            ]
            pairs |= {(a, b) for a, _, same in copies for b in same if b not in without and b != a}
            for (a, _, same), (b, storage, _) in itertools.combinations(copies, 2):
                pairs |= {(a, b)} if storage in same else set()
        self._pairs[start] |= pairs
        for a, b in pairs:
            self._partners[a].add(b)
            self._partners[b].add(a)

    def lost_write(self, graph: Graph, returned: Iterable[Node]) -> Node | None:
        """Find a write that a later read would see in Python, and doesn't in the graph."""
        live: dict[Storage, list[tuple[Storage, Node]]] = defaultdict(list)
        stale: dict[Storage, list[tuple[Node, Node]]] = defaultdict(list)
        for node in graph.nodes if self._pairs else ():
            for storage in _read_by(node) if stale else ():
                for start, write in stale.get(storage, ()):
                    if self._on_one_path(start, node) and self._on_one_path(write, node):
                        return write
            for storage in map(storage_of, written_by(node)):
                for other, start in live[storage]:
                    if self._on_one_path(start, node):
                        stale[other].append((start, node))
            for a, b in self._pairs.get(node, ()):
                live[a].append((b, node))
                live[b].append((a, node))
        lost = (write for node in returned for _, write in stale.get(storage_of(node), ()))
        return next(lost, None)

    def _on_one_path(self, a: Node, b: Node) -> bool:
        return all(self._sides[b].get(fork, side) is side for fork, side in self._sides[a].items())


def _read_by(node: Node) -> list[Storage]:
    """A branch's sides stand before it in the graph. A loop reads its operands again."""
    is_tensor = torch.utils._pytree.tree_any(torch.is_tensor, node.meta.get("val"))
    return [*map(storage_of, node.all_input_nodes)] if is_tensor and node.target is not IF else []
