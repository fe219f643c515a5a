"""Lower the branch and loop operators to `torch.cond` and `torch.while_loop`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.export import ExportedProgram

from mmrewrite.capture.control_flow.subgraphs.flow_operators import (
    IF,
    LOOP,
    SUBGRAPH_META,
    Fresh,
    interpreted,
)
from mmrewrite.capture.control_flow.subgraphs.size_facts import supposing
from mmrewrite.capture.locations import at, line_of_meta
from mmrewrite.core.activation import Kernels
from mmrewrite.errors import ExportError
from mmrewrite.torch_compat.fx_nodes import nodes_of
from mmrewrite.torch_compat.tracing import storage_of

_KINDS: dict[Any, tuple[str, Any, str]] = {
    IF: ("branch", torch.ops.higher_order.cond, "Compute both sides and choose with torch.where"),
    LOOP: ("loop", torch.ops.higher_order.while_loop, "Give it a fixed number of steps"),
}


def lower_control_flow(program: ExportedProgram, kernels: Kernels | None) -> ExportedProgram:
    """Return the program with torch's operators, or raise `ExportError` for a loop beyond them."""
    nodes = nodes_of(program.graph_module, [IF, LOOP])
    for node in nodes:
        kind, operator, advice = _KINDS[node.target]
        reason = _why_not(node) if node.target is LOOP else None
        if kernels and not kernels.has(operator):
            reason = "the backend's runtime has no operator for that"
        if reason:
            raise ExportError(
                f"This {kind} depends on the data, and {reason}.{at(line_of_meta(node.meta))}\n"
                f"{advice}, in the model or in a function rule, or use another backend."
            )
    for node in nodes:
        node.target = _LOWERED[node.target]
    for module in program.graph_module.modules() if nodes else ():
        if isinstance(module, torch.fx.GraphModule):
            module.recompile()
    return program.run_decompositions({}) if nodes else program


def _why_not(loop: Any) -> str | None:
    limit, _, body, carried, _ = loop.args
    results = getattr(loop.graph.owning_module, body.target).meta[SUBGRAPH_META].results
    stacked = [result.dims[1:] for result in results[len(carried) :]]
    shapes = [*(result.dims for result in results[: len(carried)]), *stacked]
    if any(isinstance(size, Fresh) for shape in shapes for size in shape):
        return "a tensor changes size in it, which torch.while_loop doesn't allow"
    if stacked and limit is None:
        return "it fills a list with no limit to its length, which torch.while_loop doesn't allow"
    return None


def _callable(subgraph: torch.fx.GraphModule) -> Callable[..., tuple[Tensor, ...]]:
    """torch's operators want results that are dense, and that share no memory."""

    def run(*operands: Any) -> tuple[Tensor, ...]:
        with supposing(torch._guards.detect_fake_mode(), subgraph.meta[SUBGRAPH_META].facts):
            return tuple(map(_copy, interpreted(subgraph)(*operands)))

    return run


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _unshared(operands: Sequence[Any]) -> tuple[Any, ...]:
    places = [storage_of(each) for each in operands]
    return tuple(
        each.clone() if torch.is_tensor(each) and places[number] in places[:number] else each
        for number, each in enumerate(operands)
    )


def _cond(condition: Tensor, then: Any, otherwise: Any, operands: Sequence[Any]) -> Any:
    sides = _callable(then), _callable(otherwise)
    return torch.ops.higher_order.cond(condition, *sides, _unshared(operands))


def _while_loop(
    limit: Tensor | None, going: Tensor, body: Any, carried: Sequence[Tensor], operands: Any
) -> tuple[Tensor, ...]:
    """The step's number is carried too, and so is a row for each step of each stacked result."""
    count, run = len(carried), _callable(body)
    step, tables = going.new_zeros((), dtype=torch.int64), []
    if stacked := body.graph.output_node().args[0][1 + count :]:
        assert limit is not None
        most: Any = limit.clamp(min=0).item()
        torch._check(most >= 0)
        rows = [each.meta["val"] for each in stacked]
        tables = [step.new_zeros((most, *row.shape), dtype=row.dtype) for row in rows]
    end = count + len(tables)

    def goes_on(step: Tensor, going: Tensor, *rest: Any) -> Tensor:
        return going.clone() if limit is None else going & (step < rest[-1])

    def advance(step: Tensor, going: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        going, *results = run(step, *rest[:count], *rest[end : end + len(operands)])
        rows = zip(rest[count:end], results[count:], strict=True)
        filled = (table.index_copy(0, step[None], row[None]) for table, row in rows)
        return step + 1, going.reshape(()), *results[:count], *filled

    start = (step, _copy(going.reshape(())), *map(_copy, carried), *tables)
    further = _unshared([*operands, *([] if limit is None else [limit])])
    step, _, *results = torch.ops.higher_order.while_loop(goes_on, advance, start, further)
    if tables:
        steps = step.item()
        torch._check(steps >= 0)
        torch._check(steps <= most)
    return *results[:count], *(table[:steps] for table in results[count:])


class _Inlined(HigherOrderOperator):
    """A function that a trace passes through. torch gives subgraphs only to such an operator."""

    def __init__(self, function: Callable[..., Any]):
        super().__init__(f"mmrewrite{function.__name__}")
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)


_LOWERED: dict[Any, _Inlined] = {IF: _Inlined(_cond), LOOP: _Inlined(_while_loop)}
