"""Shape(x)  ->  the same sizes, from the shapes of the graph's inputs

A node that is kept only for its shape then goes, and a cache is read by its attention alone, so
that a runtime may pass a longer buffer for it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection
from typing import Any

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import attribute, find_nodes, insert, operands
from mmrewrite.onnx.samples import symbols_in


def read_sizes_from_inputs(model: ir.Model, avoided: Collection[ir.Value]) -> None:
    """An input in `avoided` is read only for a size that the others don't give."""
    first = model.graph[0]
    recipes: dict[object, tuple[str, Any, Any]] = {}
    for inputs in ([x for x in model.graph.inputs if x not in avoided], model.graph.inputs):
        given = []
        for value in inputs:
            for axis, size in enumerate(value.shape or ()):
                if symbols_in([size]):
                    recipes.setdefault(size, ("Shape", value, axis))
                    given.append(size)
        for a, b in itertools.permutations(dict.fromkeys(given), 2):
            recipes.setdefault(a + b, ("Add", a, b))
            recipes.setdefault(a - b, ("Sub", a, b))

    @functools.cache
    def read(*sizes: object) -> ir.Value:
        if len(sizes) > 1:
            return insert(first, "Concat", *map(read, sizes), axis=0)
        if isinstance(sizes[0], int):
            return insert(first, "Constant", value_ints=sizes)
        op_type, a, b = recipes[sizes[0]]
        if op_type == "Shape":
            return insert(first, "Shape", a, start=b, end=b + 1)
        return insert(first, op_type, read(a), read(b))

    for node in find_nodes(model, "Shape"):
        sizes = list(operands(node)[0].shape or ())[
            attribute(node, "start") : attribute(node, "end")
        ]
        is_known = all(isinstance(size, int) or size in recipes for size in sizes)
        if sizes and is_known and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(read(*sizes))
