"""Views of an fx graph: a `Node` is a value, and an `Expr` an operation that makes values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import fx, nn

from mmrewrite.graph.codegen import statement_of
from mmrewrite.graph.effects import first_operand, is_part, operands
from mmrewrite.graph.examples import refresh_shapes
from mmrewrite.graph.module import TracedModule, member_at
from mmrewrite.graph.runtime import pick, updated
from mmrewrite.graph.sources import Source, source_of_path


class _View:
    """`fx` is the `torch.fx.Node` behind the view, and `owner` the module whose graph it is in."""

    def __init__(self, owner: TracedModule, node: fx.Node):
        self.owner, self.fx = owner, node

    @property
    def name(self) -> str:
        return str(self.fx.name)

    @property
    def location(self) -> str | None:
        """The `file:line` of the code that it was traced from."""
        return self.fx.meta.get("location")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.fx is self.fx

    def __hash__(self) -> int:
        return hash(self.fx)


class Node(_View):
    """A value in a graph: a tensor, a number or a submodule.

    A tensor has the `shape` and `dtype` that it had on the example. `name` is its variable in the
    graph's code, and `users` are the operations that read it, in order.
    """

    @property
    def shape(self) -> torch.Size | None:
        shape = self._fact("shape")
        return None if shape is None else torch.Size(shape)

    @property
    def dtype(self) -> torch.dtype | None:
        return self._fact("dtype")

    def _fact(self, name: str) -> Any:
        if self.owner.routine.stale:
            with contextlib.suppress(Exception):  # an edit may be half made; `compile` tells
                refresh_shapes(self.owner)
        return self.fx.meta.get(name)

    @property
    def expr(self) -> Expr | None:
        """The operation that makes this value, or None for an input."""
        node = self.fx
        while is_part(node):
            node = operands(node)[0 if node.target is pick else -1]
        return None if node.op == "placeholder" else expr_for(self.owner, node)

    @property
    def users(self) -> list[Expr]:
        users = sorted(user for user in self.fx.users if user.op != "output" and not is_part(user))
        return [expr_for(self.owner, user) for user in users]

    @property
    def source(self) -> Source | None:
        """Where an input, a weight or a constant came from. A computed value has None."""
        if "source" not in self.fx.meta and self.fx.op == "get_attr":
            return source_of_path(str(self.fx.target))
        return self.fx.meta.get("source")

    def __repr__(self) -> str:
        shape = (
            "" if self.shape is None else f" {self.dtype}{list(self.shape)}".replace("torch.", "")
        )
        return f"<Node {self.name}{shape}>"


class Expr(_View):
    """An operation, which the graph's code calls `name`.

    `args` and `kwargs` are its arguments, and `inputs` the nodes among them.
    """

    @property
    def inputs(self) -> list[Node]:
        return [Node(self.owner, node) for node in operands(self.fx)]

    @property
    def outputs(self) -> list[Node]:
        """Its results; or if it has none, as with `x[i] = y`, the tensors that it changed."""
        kind, nodes = self.fx.meta.get("kind"), [self.fx]
        if kind in ("group", "nothing"):
            part = pick if kind == "group" else updated
            nodes = sorted(user for user in self.fx.users if user.target is part)
        return [Node(self.owner, node) for node in nodes]

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(fx.map_arg(self.fx.args, self._view))

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(fx.map_arg(self.fx.kwargs, self._view))

    def _view(self, node: fx.Node) -> Any:
        return Node(self.owner, node)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {statement_of(self.fx)}>"


class CallFunction(Expr):
    """A call of the function `func`."""

    @property
    def func(self) -> Callable[..., Any]:
        return cast(Callable[..., Any], self.fx.target)


class CallMethod(Expr):
    """A call of the `method` of `inputs[0]`. Calling a submodule is its method `__call__`."""

    @property
    def method(self) -> str:
        return str(self.fx.target)

    @property
    def module(self) -> nn.Module | None:
        """The submodule that is called, or None for a tensor's method."""
        if self.method != "__call__":
            return None
        return member_at(self.owner, str(first_operand(self.fx).target))


class _Member(Expr):
    @property
    def path(self) -> str:
        """The dotted path from the graph's module."""
        return str(self.fx.target)

    @property
    def value(self) -> Any:
        """The tensor or submodule itself."""
        return member_at(self.owner, self.path)

    @property
    def source(self) -> Source | None:
        """Where the value came from in the original model."""
        return self.outputs[0].source


class GetAttr(_Member):
    """A read of a submodule or a weight."""


class Constant(_Member):
    """A read of a captured tensor; or in a flat graph, of any layer or weight."""


def expr_for(owner: TracedModule, node: fx.Node) -> Expr:
    if node.op == "get_attr":
        return (Constant if node.meta.get("constant") else GetAttr)(owner, node)
    return (CallMethod if node.op == "call_method" else CallFunction)(owner, node)
