"""The arguments of one call of a model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from mmrewrite.capture.structure import with_tensors
from mmrewrite.core.annotations import signature_of
from mmrewrite.errors import ConfigError


@dataclass(frozen=True, eq=False)
class Inputs:
    """Positional and keyword arguments. A lone tensor may stand for `args`."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        args: Any = () if self.args is None else self.args
        args = (args,) if torch.is_tensor(args) else args
        if not isinstance(args, (tuple, list)):
            raise ConfigError(
                f"args must be a tuple, not a {type(args).__name__}. Write (value,) for one "
                "argument, and give keyword arguments as kwargs."
            )
        if not isinstance(self.kwargs or {}, Mapping):
            raise ConfigError(f"kwargs must be a dict, not a {type(self.kwargs).__name__}.")
        object.__setattr__(self, "args", tuple(args))
        object.__setattr__(self, "kwargs", dict(self.kwargs or {}))


class Function(torch.nn.Module):
    """A plain function as a model."""

    def __init__(self, function: Callable[..., Any]):
        super().__init__()
        self.forward = function
        if isinstance(getattr(function, "__self__", None), torch.nn.Module):
            self.owner = function.__self__  # type: ignore[attr-defined]


def as_module(model: Any) -> torch.nn.Module:
    if isinstance(model, type) or not callable(model):
        raise ConfigError(
            f"The model must be an nn.Module instance or a function, not {model!r:.80}."
        )
    return model if isinstance(model, torch.nn.Module) else Function(model)


def as_inputs(args: Any, kwargs: Mapping[str, Any] | None = None) -> Inputs:
    return args if isinstance(args, Inputs) and not kwargs else Inputs(args, kwargs or {})


def replace_tensors(inputs: Inputs, tensors: Sequence[Any]) -> Inputs:
    """Copy the arguments, with other tensors in the places of theirs."""
    return Inputs(*with_tensors((inputs.args, inputs.kwargs), iter(tensors)))


def parameters_of(model: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return signature_of(getattr(model, "forward", model)).parameters
    except (TypeError, ValueError):
        return {}


def positional_names(model: Any, count: int) -> list[str]:
    """Name the parameters that can be given by position, at least `count` of them."""
    parameters = parameters_of(model).values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "input")
    return names + [f"{rest}.{index}" for index in range(count - len(names))]
