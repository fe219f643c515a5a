"""Each distinct operator of a captured program as a piece. One small file holds them all."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from mmrewrite.capture.inputs import Function, Inputs
from mmrewrite.capture.locations import line_of_meta
from mmrewrite.checking.isolation import Piece, Reached, Suspect, kind_of, suspects_among
from mmrewrite.checking.judge import Judge
from mmrewrite.checking.probing import Run
from mmrewrite.checking.programs import call_of, walk
from mmrewrite.checking.reference import Reference, Tensors
from mmrewrite.checking.runtime_process import RuntimeFailed
from mmrewrite.errors import RewriteError
from mmrewrite.torch_compat.export_program import runnable
from mmrewrite.torch_compat.watching import Call, dense_tensors, is_operator, is_vmapped

# Values pass through these as they are, like those of a view.
_COPIES = ("alias", "cat", "clone", "copy", "dropout", "lift_fresh_copy", "repeat", "stack")

# Exports a function of tensors on its example, and returns what runs the file.
Export = Callable[[torch.nn.Module, Tensors], Run]


@dataclass
class _Operation:
    """A call of `node`. `varies` says which of its tensors follow the model's inputs."""

    node: Node
    call: Call
    varies: list[bool]

    def operands_of(self, call: Call) -> list[torch.Tensor]:
        return [tensor for tensor, varies in zip(call.tensors, self.varies, strict=True) if varies]

    def __call__(self, *operands: torch.Tensor) -> Any:
        rest, flags = iter(operands), iter(self.varies)
        call = self.call.mapped(lambda tensor: next(rest) if next(flags) else tensor)
        return (call.mapped(torch.clone) if call.writes else call).run()


def wrong_operators(
    program: ExportedProgram, example: Tensors, export: Export, integer_bits: int
) -> list[Suspect]:
    """Test the operators that the model's own inputs don't reach directly."""
    module = runnable(program)
    found = [(each, _piece(module, each)) for each in _distinct_operations(module, example)]
    operations = [operation for operation, piece in found if piece]
    pieces = [piece for _, piece in found if piece]
    if not pieces:
        return []

    def together(*tensors: torch.Tensor) -> list[Any]:
        rest = iter(tensors)
        return [each(*(next(rest) for _ in range(sum(each.varies)))) for each in operations]

    run = export(Function(together), [tensor for piece in pieces for tensor in piece.operands])
    return suspects_among(pieces, functools.partial(_run, pieces, run), integer_bits=integer_bits)


def _run(
    pieces: Sequence[Piece], run: Run, turn: Sequence[Tensors | None]
) -> list[Tensors | str | None]:
    """An error in one operator ends the call, so then each has a call of its own."""
    chosen = [operands or piece.operands for piece, operands in zip(pieces, turn, strict=True)]
    try:
        outputs = iter(run([tensor for operands in chosen for tensor in operands], 0.0)[0])
    except RuntimeFailed as error:
        if sum(map(bool, turn)) == 1:
            return [operands and str(error) for operands in turn]  # type: ignore[misc]
        return [
            operands and _run(pieces, run, [t if t is operands else None for t in turn])[number]
            for number, operands in enumerate(turn)
        ]
    return [[next(outputs) for _ in piece.judge.first.outputs] for piece in pieces]


def _distinct_operations(module: GraphModule, example: Tensors) -> list[_Operation]:
    """The smallest call of each operator with each set of options, dtypes and ranks."""
    found: dict[Hashable, _Operation] = {}

    @functools.cache
    def varies(node: Node) -> bool:
        return node.op == "placeholder" or any(
            varies(source) for source in node.all_input_nodes if not _is_number(source)
        )

    def visit(node: Node, values: Mapping[Node, Any]) -> None:
        if not varies(node) or not _computes(node):
            return
        sources: list[Node] = []
        torch.fx.node.map_arg((node.args, node.kwargs), sources.append)
        sources = [source for source in sources if torch.is_tensor(values[source])]
        call = call_of(node, values)
        is_direct = all(s.op in ("placeholder", "get_attr") for s in sources)
        if (is_direct and node.graph is module.graph) or len(sources) != len(call.tensors):
            return
        if any(map(is_vmapped, call.tensors)):  # these can't be used outside their vmap
            return
        operation = _Operation(node, call, [varies(source) for source in sources])
        options = torch.fx.node.map_arg(
            (node.args, node.kwargs),
            lambda source: "a number" if _is_number(source) else values[source],
        )
        key = node.target, kind_of(options), *operation.varies
        if 0 < _size(call) < (_size(found[key].call) if key in found else float("inf")):
            flags = iter(operation.varies)
            operation.call = call.mapped(
                lambda t: t.detach().clone() if next(flags) else t.detach()
            )
            found[key] = operation

    with contextlib.suppress(Exception), torch.no_grad():  # the calls up to there still count
        walk(module, example, visit)
    return list(found.values())


def _size(call: Call) -> int:
    return sum(map(torch.numel, call.tensors))


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (torch.SymInt, torch.SymFloat, torch.SymBool))


def _computes(node: Node) -> bool:
    if not is_operator(node.target) or node.target.namespace not in ("aten", "torchvision"):
        return False
    call = Call(node.target, node.args, node.kwargs)
    name = call.name
    if name.startswith("_unsafe") or "backward" in name or "batch_sizes" in call.named:
        return False  # they trust integers that another operator made, and crash on others
    if name in _COPIES or name.startswith("new_") or name.endswith("_like"):
        return False
    results = node.meta.get("val")
    results = results if isinstance(results, (list, tuple)) else [results]
    return (name == "to" or not node.target.is_view) and all(map(torch.is_tensor, results))


def _piece(module: GraphModule, operation: _Operation) -> Piece | None:
    """Return None for an operator that has no one right result."""
    node, operands = operation.node, tuple(operation.operands_of(operation.call))

    def stop(visited: Node, values: Mapping[Node, Any]) -> None:
        if visited is node:
            raise Reached(operation.operands_of(call_of(node, values)))

    reference = Reference(Function(operation), Inputs(operands))
    try:
        first = reference.first_run(operands)
    except RewriteError:
        return None
    if first.drew_numbers or not dense_tensors(first.outputs):
        return None
    name, line = f"the operator {node.target}", line_of_meta(node.meta)
    return Piece(name, line, Judge(reference, first), operands, lambda t: walk(module, t, stop))
