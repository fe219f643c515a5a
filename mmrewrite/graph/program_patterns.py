"""Replace a pattern of torch code in an `ExportedProgram`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx.passes.utils.matcher_utils import InternalMatch, SubgraphMatcher

from mmrewrite.core.annotations import signature_of
from mmrewrite.errors import summarize
from mmrewrite.torch_compat.aten_graphs import is_in_place, is_view, trace_to_aten

_PROVENANCE = ("stack_trace", "nn_module_stack", "torch_fn")


def replace_in_program(
    program: ExportedProgram,
    pattern: Callable[..., Any],
    replacement: Callable[..., Any],
    example: Sequence[Any] | Callable[[], Sequence[Any]] | None,
) -> int:
    """Replace each match in place, and count them. Each is traced with its own sizes."""
    wanted = _trace_pattern(pattern, example)
    replaced: dict[fx.Node, fx.Node] = {}
    count = 0
    for match in SubgraphMatcher(wanted, remove_overlapping_matches=True).match(program.graph):
        matched = sorted(new for old, new in match.nodes_map.items() if old.op != "placeholder")
        inputs = [replaced.get(node, node) for node in match.placeholder_nodes]
        if not _can_move_to_its_end(matched):
            continue
        values = [node.meta["val"] if isinstance(node, fx.Node) else node for node in inputs]
        traced = trace_to_aten(replacement, values)
        if traced.graph.output_node().all_input_nodes:
            replaced.update(_splice(program, match, matched, traced, inputs))
            count += 1
    return count


def _trace_pattern(pattern: Callable[..., Any], example: Any) -> fx.Graph:
    if example is None:
        example = [torch.ones(4, 4) for _ in signature_of(pattern).parameters]
    try:
        traced = trace_to_aten(pattern, example() if callable(example) else example)
    except Exception as error:
        raise ValueError(
            f"its pattern can't run on its example, {summarize(error)}; give arguments that suit "
            "it as example=, which are 4 x 4 float tensors otherwise"
        ) from error
    if traced.graph.find_nodes(op="get_attr"):
        raise ValueError("its pattern holds a tensor; make that an argument of the pattern")
    return traced.graph


def _can_move_to_its_end(matched: list[fx.Node]) -> bool:
    """The replacement runs at the match's end, so nothing in between may write, or read from it."""
    inside, node = set(matched), matched[0]
    while node is not matched[-1]:
        if node not in inside and (is_in_place(node) or inside.intersection(node.all_input_nodes)):
            return False
        node = node.next
    return True


def _splice(
    program: ExportedProgram,
    match: InternalMatch,
    matched: list[fx.Node],
    traced: fx.GraphModule,
    inputs: list[Any],
) -> dict[fx.Node, fx.Node]:
    graph, last = program.graph, matched[-1]
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in traced.graph.find_nodes(op="get_attr"):
        copies[node] = _lift(program, getattr(traced, node.target), node.meta["val"])
    with graph.inserting_before(last.next):
        results = graph.graph_copy(traced.graph, copies)
        results = results if isinstance(results, (tuple, list)) else [results]
        if len(results) != len(match.returning_nodes):
            raise ValueError(
                f"it returns {len(results)} values, and its pattern {len(match.returning_nodes)}"
            )
        results = [_unshared(node) for node in results]
    for node in (*copies.values(), *results):
        if isinstance(node, fx.Node) and node > last:
            node.meta.update({key: last.meta[key] for key in _PROVENANCE if key in last.meta})
    replaced = dict(zip(match.returning_nodes, results, strict=True))
    for old, new in replaced.items():
        if any(user.op == "output" for user in old.users):
            for spec in program.graph_signature.output_specs:
                spec.arg.name = new.name if spec.arg.name == old.name else spec.arg.name
        old.replace_all_uses_with(new)
    for node in reversed(matched):
        graph.erase_node(node)
    return replaced


def _unshared(node: fx.Node) -> fx.Node:
    """Copy a result that is an older value or a view, lest a later in-place operator reach it."""
    if not node.users and node.op != "placeholder" and not is_view(node):
        return node
    copy = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    copy.meta["val"] = node.meta["val"]
    return copy


def _lift(program: ExportedProgram, tensor: torch.Tensor, fake: torch.Tensor) -> fx.Node:
    """Make `tensor` a constant of the program, which takes it as an input before the user's."""
    specs = program.graph_signature.input_specs
    index = sum(spec.kind != InputKind.USER_INPUT for spec in specs)
    with program.graph.inserting_before(list(program.graph.nodes)[index]):
        node = program.graph.placeholder("c_replacement")
    node.target, node.meta["val"] = node.name, fake
    program.constants[node.name] = tensor
    specs.insert(index, InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), node.name))
    return node
