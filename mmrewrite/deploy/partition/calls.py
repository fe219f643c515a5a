"""Get between a running model and its calls of submodules and marked functions."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from mmrewrite.graph.layout import split
from mmrewrite.graph.marks import Mark, listening_to_marks
from mmrewrite.graph.sources import LocalSource
from mmrewrite.torch_compat.tracing import announcing_capture

_RECEIVERS = ("self", "cls", "ctx", "rewriter")


class Site(NamedTuple):
    """A mark's name, or a submodule's path."""

    name: str
    is_mark: bool = False


class Invocation(NamedTuple):
    site: Site
    mark: Mark | None
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def arguments(self) -> dict[str, Any]:
        """The arguments that hold tensors, by parameter name."""
        try:
            parameters = list(inspect.signature(self.function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        names = [item.name for item in parameters if item.kind < item.VAR_POSITIONAL]
        rest = next((item.name for item in parameters if item.kind is item.VAR_POSITIONAL), "input")
        names += [f"{rest}.{index}" for index in range(len(self.args) - len(names))]
        given = {**dict(zip(names, self.args, strict=False)), **self.kwargs}
        return {
            name: value for name, value in given.items() if name not in _RECEIVERS and leaves(value)
        }


def leaves(value: Any) -> dict[str, torch.Tensor]:
    """The tensors inside a value, each under the expression that leads to it."""
    return {str(source): leaf for source, leaf in split(value, LocalSource(""))[1]}


def named_leaves(values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {
        f"{name}{path}": leaf
        for name, item in values.items()
        for path, leaf in leaves(item).items()
    }


def copied(value: Any) -> Any:
    layout, found = split(value)
    return layout.build(leaf.clone() for _, leaf in found)


@contextlib.contextmanager
def intercepting(
    modules: Mapping[str, nn.Module], handle: Callable[[Invocation], Any]
) -> Iterator[None]:
    """Let `handle` make each call of a mark, or of one of `modules`.

    Libraries are told that the model is being captured, as some pass other arguments then.
    """

    def on_mark(mark: Mark, function: Any, args: Any, kwargs: Any) -> Any:
        return handle(Invocation(Site(mark.name, True), mark, function, args, kwargs))

    def stand_between(path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            return handle(Invocation(Site(path), None, forward, args, kwargs))

        return intercepted

    with contextlib.ExitStack() as undo, listening_to_marks(on_mark), announcing_capture():
        for path, module in modules.items():
            own = vars(module)
            with contextlib.suppress(AttributeError):  # a scripted container has no forward
                before, own["forward"] = own.get("forward"), stand_between(path, module.forward)
                undo.callback(_put_back, own, before)
        yield


def _put_back(attributes: dict[str, Any], forward: Any) -> None:
    if forward is None:
        attributes.pop("forward", None)
    else:
        attributes["forward"] = forward
