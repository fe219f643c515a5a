"""A plan in force, with the log that undoes it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from mmrewrite.core.environment import Environment
from mmrewrite.core.plugins import load_plugins
from mmrewrite.core.registry import all_rules
from mmrewrite.core.selection import Plan, select

Pass = Callable[[Any], Any]


@dataclass
class Activation:
    """One entry into a context. Whoever changes anything pushes the way back onto `undo`."""

    env: Environment
    plan: Plan
    options: Mapping[str, Any]  # extra keywords, for the rules
    model: Any = None  # a module rule for the model's own class replaces this
    undo: ExitStack = field(default_factory=ExitStack)

    def apply(self) -> None:
        for registry, bindings in self.plan.bindings.items():
            registry.apply(bindings, self)


@dataclass(frozen=True)
class Kernels:
    """What the runtime of a backend that takes the program can compute."""

    has: Callable[[Any], bool]  # whether it has an operator
    has_float64: bool = True
    folds_weights: bool = False


@dataclass
class Lowering:
    """What the active rules add to one export, in the order in which it is used.

    `exporter` is "dynamo" or "torchscript" for the two ONNX exporters, and "program" when a
    backend takes the `ExportedProgram` itself. A pass returns the program or model to go on with.
    `opset` is that of the graph that rules see, which is lowered to `wanted_opset` after them.
    Leaving the `with` block undoes whatever was patched for this export.
    """

    activation: Activation
    exporter: str
    opset: int | None = None
    program_passes: list[Pass] = field(default_factory=list)  # on the program as captured
    decompositions: dict[Any, Callable[..., Any]] = field(default_factory=dict)
    decomposed_passes: list[Pass] = field(default_factory=list)
    translations: dict[Any, Callable[..., Any]] = field(default_factory=dict)
    onnx_passes: list[Pass] = field(default_factory=list)  # on the onnx_ir.Model
    undo: ExitStack = field(default_factory=ExitStack)
    wanted_opset: int | None = None
    opset_node: Any = None  # the ONNX node that needs a higher opset than the wanted one
    kernels: Kernels | None = None  # if a "program" backend lacks any
    fallbacks: dict[Any, Callable[..., Any]] = field(default_factory=dict)  # for what it lacks

    def __enter__(self) -> Lowering:
        try:
            for registry, bindings in self.activation.plan.bindings.items():
                registry.lower(bindings, self)
        except BaseException:
            self.undo.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo.close()


def run_passes(passes: list[Pass], model: Any) -> Any:
    for step in passes:
        model = step(model)
    return model


def plan_for(
    cfg: Any,
    backend: object = None,
    ir: object = None,
    *,
    lenient: bool = False,
    without: Iterable[tuple[str, str]] = (),
) -> tuple[Environment, Plan]:
    """Load the plugins that the config allows, and select among all the rules there are."""
    env = Environment.of(cfg, backend, ir)
    load_plugins(env.block_plugins, env.strict)
    env = Environment.of(cfg, backend, ir)  # a plugin may just have told us the backend's IR
    env = replace(env, without=frozenset(without))
    return env, select(all_rules(), env, lenient=lenient)
