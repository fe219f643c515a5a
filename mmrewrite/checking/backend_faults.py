"""Find the operator that a backend gets wrong, by exporting the first part of a program."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Callable, Sequence

import torch
from torch import fx
from torch.export import ExportedProgram

from mmrewrite.capture.captured import Capture
from mmrewrite.capture.locations import line_of_onnx_node
from mmrewrite.capture.signature import to_file
from mmrewrite.checking.divergence import Divergence, agree, at_node
from mmrewrite.checking.reference import Tensors
from mmrewrite.checking.runtime_process import RuntimeFailed
from mmrewrite.torch_compat.export_program import runnable


def operator_named_in(message: str, capture: Capture | None) -> Divergence | None:
    """A runtime's error names an ONNX node. Find the operator and the model's line behind it."""
    model = capture.onnx if capture else None
    words = set(re.findall(r"[\w.]+", message))
    named = (node for node in (model.graph.all_nodes() if model else ()) if node.name in words)
    found = (Divergence(f"the ONNX operator {n.op_type}", line_of_onnx_node(n)) for n in named)
    return next(found, None)


def first_wrong_operator(
    program: ExportedProgram, tensors: Tensors, deployed: Callable[[fx.GraphModule], Tensors]
) -> Divergence | None:
    """`deployed(module)` exports a module, and returns what its files give on `tensors`.

    One export with every value as an output shows a wrong kernel. It hides a wrong fusion, and a
    crash has no outputs, so for those the program is cut short, by bisection.
    """
    whole = runnable(program)
    nodes = [n for n in whole.graph.nodes if n.op == "call_function" and _is_tensor(n)]

    def wrong_among(outputs: Sequence[fx.Node]) -> list[fx.Node]:
        module = _returning(whole, outputs)
        with torch.no_grad():
            expected = module(*(to_file(tensor).clone() for tensor in tensors))
        results = zip(outputs, expected, deployed(module), strict=True)
        return [node for node, want, got in results if not agree(to_file(want).cpu(), got)]

    @functools.cache
    def fails_up_to(last: int) -> bool:
        done = set(nodes[: last + 1])
        live = [n for n in nodes[:last] if any(_goes_on(u) and u not in done for u in n.users)]
        try:
            return bool(wrong_among([*live, nodes[last]]))
        except RuntimeFailed:
            return True

    if not nodes:
        return None
    try:
        if wrong := wrong_among(nodes):
            return at_node(wrong[0])
    except RuntimeFailed:
        pass
    if not fails_up_to(len(nodes) - 1):
        return None
    return at_node(nodes[bisect.bisect_left(range(len(nodes) - 1), True, key=fails_up_to)])


def _is_tensor(node: fx.Node) -> bool:
    return torch.is_tensor(node.meta.get("val"))


def _goes_on(user: fx.Node) -> bool:
    """Whether a node passes a tensor on, unlike an assertion or a reading of a size."""
    return user.op == "output" or isinstance(user.meta.get("val"), (torch.Tensor, list, tuple))


def _returning(module: fx.GraphModule, outputs: Sequence[fx.Node]) -> fx.GraphModule:
    """Copy `module` up to the last of `outputs`, and have it return those."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in module.graph.nodes:
        if node.op == "placeholder" or outputs[-1] not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return fx.GraphModule(module, graph)
