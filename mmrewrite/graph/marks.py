"""Marks name the places where a model can be cut. They do nothing unless a cut is being made."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from mmrewrite.errors import RuleError

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Mark:
    name: str
    inputs: tuple[str, ...] | None
    outputs: tuple[str, ...] | None


# Takes the mark, the marked function, args and kwargs, and makes the call.
Listener = Callable[[Mark, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

# By thread. Unlike a ContextVar, an empty dict doesn't break a torch.compile graph.
_listeners: dict[int, Listener] = {}


def mark(
    name: str,
    inputs: str | Sequence[str] | None = None,
    outputs: str | Sequence[str] | None = None,
) -> Callable[[Function], Function]:
    """Let `partition_config` cut at `name:input` and `name:output` of a function or method.

    `inputs` names the arguments that hold tensors, in order, and `outputs` the results.
    """
    if not isinstance(name, str) or not name or set(name) & set(":[]"):
        raise RuleError(f"A mark needs a name without ':' or brackets: @mark('x'), not {name!r}.")
    found = Mark(name, _names(inputs, "inputs"), _names(outputs, "outputs"))

    def decorate(function: Function) -> Function:
        if not inspect.isroutine(function):
            raise RuleError(f"mark({name!r}) goes on a function or method, not on {function!r}.")

        @functools.wraps(function)
        def marked(*args: Any, **kwargs: Any) -> Any:
            if _listeners and threading.get_ident() in _listeners:
                return _listeners[threading.get_ident()](found, function, args, kwargs)
            return function(*args, **kwargs)

        vars(marked)["__prepare_scriptable__"] = lambda: function  # for torch.jit.script
        return cast(Function, marked)

    return decorate


@contextlib.contextmanager
def listening_to_marks(listener: Listener) -> Iterator[None]:
    """Hand this thread's calls of marked functions to `listener`."""
    thread = threading.get_ident()
    outer = _listeners.get(thread)
    _listeners[thread] = listener
    try:
        yield
    finally:
        if outer is None:
            del _listeners[thread]
        else:
            _listeners[thread] = outer


def _names(given: str | Sequence[str] | None, what: str) -> tuple[str, ...] | None:
    names = (given,) if isinstance(given, str) else given
    if names is None:
        return None
    if not isinstance(names, (list, tuple)) or not all(isinstance(n, str) and n for n in names):
        raise RuleError(f"A mark's {what} are a list of names, not {given!r}.")
    return tuple(names)
