"""The modules that a trace is made of."""

from __future__ import annotations

import functools
import types
from typing import TYPE_CHECKING, Any

from torch import fx, nn

from mmrewrite.core.targets import label_of
from mmrewrite.graph.effects import first_operand
from mmrewrite.graph.routine import Routine
from mmrewrite.torch_compat.tracing import members_of

if TYPE_CHECKING:
    from mmrewrite.graph.graph import Graph

_RESERVED = ("graph", "flatten", "routine", "traced_from")


class Holder(nn.Module):
    """Stands for a module without a graph of its own, and holds its weights and submodules.

    `traced_from` names the original class and its bases, so that loading needs none of them.
    """

    def __init__(self, traced_from: tuple[str, ...] = ()):
        super().__init__()
        self.traced_from = traced_from

    def __getitem__(self, key: int | str) -> Any:
        """Index what was a `Sequential`, a `ModuleList` or a `ModuleDict`."""
        children = members_of(self)[2]
        return children[key] if isinstance(key, str) else list(children.values())[key]

    def extra_repr(self) -> str:
        return self.traced_from[0] if self.traced_from else ""


class _Forward:
    """Gives each traced module a `forward` with its own signature."""

    def __get__(self, module: TracedModule | None, kind: type | None = None) -> Any:
        return _forward if module is None else types.MethodType(module.routine.entry(), module)


def _forward(self: TracedModule, *args: Any, **kwargs: Any) -> Any:
    return self.routine.entry()(self, *args, **kwargs)


class TracedModule(Holder):
    """A module whose `forward` is its `graph`. `trace_module` makes it."""

    forward = _Forward()

    def __init__(self, routine: Routine, traced_from: tuple[str, ...] = ()):
        super().__init__(traced_from)
        self.routine = routine

    @property
    def graph(self) -> Graph:
        from mmrewrite.graph.graph import Graph

        return Graph(self)

    def flatten(self) -> TracedModule:
        """Return a copy with one graph, in which only `torch.nn` layers are still called."""
        from mmrewrite.graph.editing.flattening import flatten

        return flatten(self)


def class_names(module: nn.Module) -> tuple[str, ...]:
    if isinstance(module, Holder):
        return module.traced_from
    return tuple(label_of(kind) for kind in type(module).__mro__[:-1])


def member_name(name: str) -> str:
    """A member that would be hidden by one of `TracedModule`'s own gets an underscore."""
    return f"{name}_" if name in _RESERVED else name


def callee_of(owner: TracedModule, node: fx.Node) -> TracedModule | None:
    """Return the submodule that `node` calls, if that has a graph."""
    if node.op != "call_method" or node.target != "__call__":
        return None
    callee = member_at(owner, str(first_operand(node).target))
    return callee if isinstance(callee, TracedModule) else None


def member_at(module: nn.Module, path: str) -> Any:
    return functools.reduce(getattr, filter(None, path.split(".")), module)


def join(*paths: str) -> str:
    return ".".join(filter(None, paths))
