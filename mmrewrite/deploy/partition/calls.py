"""Get between a running model and its calls of submodules and marked functions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from mmrewrite.capture.inputs import positional_names
from mmrewrite.capture.structure import map_tensors, tensors_in
from mmrewrite.graph.marks import Mark, listening_to_marks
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
        names = positional_names(self.function, len(self.args))
        given = {**dict(zip(names, self.args, strict=False)), **self.kwargs}
        return {
            name: value
            for name, value in given.items()
            if name not in _RECEIVERS and tensors_in(value)
        }


def copied(value: Any) -> Any:
    """Copy a nested value and its tensors."""
    return map_tensors(value, lambda tensor: tensor.clone())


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
