"""Values to run a graph on while it is edited, and the shapes that follow from them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from mmrewrite.capture.model_state import ModelState
from mmrewrite.graph.codegen import Observer
from mmrewrite.graph.errors import GraphError
from mmrewrite.graph.layout import is_tensor
from mmrewrite.graph.module import TracedModule
from mmrewrite.graph.routine import Routine
from mmrewrite.graph.tracing.scope import describe
from mmrewrite.rewriters.interception import suspended


class Example:
    """An input that a module was traced with. It is the user's data, so it isn't saved."""

    def __init__(self, tensor: torch.Tensor | None = None):
        self.tensor = tensor

    def __deepcopy__(self, memo: Any) -> Example:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Example, ()


@dataclass(frozen=True)
class DynamicNumber:
    """A number to trace with that must not be fixed, such as a size."""

    value: int | float


def example_value(node: fx.Node) -> Any:
    """Return a value of a node's kind. Zero is a safe index, and one a safe divisor."""
    meta = node.meta
    if (example := meta.get("example")) and example.tensor is not None:
        return example.tensor.clone()
    if meta.get("kind") == "tensor":
        make = torch.ones if meta["dtype"].is_floating_point else torch.zeros
        return make(meta["shape"], dtype=meta["dtype"], device=meta["device"])
    if "value" not in meta:
        raise GraphError(f"The node {node.name} is not a tensor or a number.")
    return meta["value"]


def routines_of(module: TracedModule) -> list[Routine]:
    return [item.routine for item in module.modules() if isinstance(item, TracedModule)]


@contextlib.contextmanager
def observing(watched: dict[Routine, Collection[fx.Node]], observe: Observer) -> Iterator[None]:
    before = {routine: routine.watching for routine in watched}
    try:
        for routine, nodes in watched.items():
            routine.watching = (*before[routine], (nodes, observe))
            routine.changed()
        yield
    finally:
        for routine, watching in before.items():
            routine.watching = watching
            routine.changed()


def run_on_example(
    module: TracedModule, watched: dict[Routine, Collection[fx.Node]], observe: Observer
) -> None:
    """Run a module on its example, and leave its state and the random numbers as they were."""
    state = ModelState(module)
    with (
        suspended(),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        observing(watched, observe),
    ):
        try:
            module.routine.function()(module, *map(example_value, module.routine.inputs()))
        finally:
            state.restore()


def refresh_shapes(module: TracedModule) -> None:
    """Learn every node's shape again. A module that is called twice gets its first call's."""
    routines = routines_of(module)
    seen: set[fx.Node] = set()

    def observe(node: fx.Node, value: Any) -> None:
        if node not in seen and node.meta.get("kind") in ("tensor", "value"):
            seen.add(node)
            describe(node, value)

    for routine in routines:
        routine.stale = False
    run_on_example(module, {routine: set(routine.graph.nodes) for routine in routines}, observe)


def real_values(module: TracedModule, nodes: Collection[fx.Node]) -> dict[fx.Node, Any]:
    """Return what the nodes hold on the example, as far as the graph runs."""
    values: dict[fx.Node, Any] = {}

    def observe(node: fx.Node, value: Any) -> None:
        values[node] = value.clone() if is_tensor(value) else value

    with contextlib.suppress(Exception):
        run_on_example(module, {module.routine: nodes}, observe)
    return values
