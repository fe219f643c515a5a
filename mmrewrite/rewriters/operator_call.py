"""One call of a PyTorch operator, as an operator rule sees it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from mmrewrite.core.annotations import signature_of
from mmrewrite.torch_compat.operators import bind, parameters_of


class OperatorCall:
    """Each argument is an attribute, under its name in the operator's schema, defaults included.

    The tensors have shapes and dtypes but no values. `input` is always the first argument.
    The decorator's and the context's extra keywords are attributes too.
    """

    def __init__(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], extras: Mapping[str, Any]
    ):
        self.op, self.args, self.kwargs, self._extras = op, args, kwargs, extras
        self.cfg, self.backend = extras.get("cfg"), extras.get("backend")
        self.notes: list[str] = []

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """The arguments by name, in the schema's order."""
        return bind(self.op, self.args, self.kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "input":
            return next(iter(self.arguments.values()))
        for source in (self.arguments, self._extras):
            if name in source:
                return source[name]
        raise AttributeError(f"{self.op} has no argument {name!r}, only {list(self.arguments)}.")

    @property
    def origin_func(self) -> Any:
        """The operator overload itself."""
        return self.op

    def note(self, text: str) -> None:
        """Add a remark, such as the error of an approximation, to the report."""
        self.notes.append(text)

    def run(self, body: Callable[..., Any], first: Sequence[Any], arguments: Any = None) -> Any:
        """Call `body(*first, ...)` with the operator's arguments, in the schema's order.

        An argument that has its default is left out if the body has no parameter for it.
        """
        room, names = _parameters(body)
        args, kwargs = list(first), {}
        values = (self.arguments if arguments is None else arguments).values()
        for (name, default, keyword_only), value in zip(
            parameters_of(self.op), values, strict=True
        ):
            plain = isinstance(value, (bool, int, float, str, list, type(None)))
            unneeded = plain and repr(value) == repr(default)
            if keyword_only:
                if name in names or not unneeded:
                    kwargs[name] = value
            elif len(args) < room or not unneeded:
                args.append(value)
        return body(*args, **kwargs)


def any_complex(values: Iterable[object]) -> bool:
    """Whether any of the nested `values` is a complex tensor, number or dtype."""
    return any(map(_is_complex, values))


def _is_complex(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_complex()
    if isinstance(value, (list, tuple)):
        return any_complex(value)
    return isinstance(value, complex) or (isinstance(value, torch.dtype) and value.is_complex)


@functools.lru_cache(maxsize=1024)
def _parameters(body: Callable[..., Any]) -> tuple[float, frozenset[str]]:
    """Return how many positional arguments `body` takes, and the names of its parameters."""
    parameters = signature_of(body).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    room = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
    takes_any = inspect.Parameter.VAR_POSITIONAL in kinds
    return float("inf") if takes_any else room, frozenset(parameters)
