"""The public dotted names of the functions that a graph calls."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from mmrewrite.torch_compat.torch_function import is_operator

_HOMES = ("torch", "torch.nn.functional", "torch.linalg", "torch.fft", "torch.special")
_BUILTIN_HOMES = ("operator", "math", "builtins")
_OPERATORS = {"truediv": "div", "mod": "remainder", "rtruediv": "rdiv", "itruediv": "div_"}
_IN_PLACE = ("add", "sub", "mul", "div", "pow", "floordiv", "and", "or", "xor")


@functools.lru_cache(maxsize=4096)
def dotted_name(function: Callable[..., Any]) -> str | None:
    """Return a name by which `function` can be imported, if it has one."""
    if is_operator(function):
        return f"torch.ops.{function}"
    name = getattr(function, "__name__", "")
    home = getattr(function, "__module__", None)
    candidates = [f"{module}.{name}" for module in (*_HOMES, *_BUILTIN_HOMES)]
    for module in ("linalg", "fft", "special"):
        candidates.append(f"torch.{module}.{name.removeprefix(f'{module}_')}")
    candidates.append(f"{home}.{getattr(function, '__qualname__', name)}")
    return next((item for item in candidates if _look_up(item) is function), None)


def _look_up(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    try:
        return vars(pkgutil.resolve_name(module)).get(attribute)
    except (ImportError, AttributeError, ValueError, TypeError):
        return None


def method_name(function: Callable[..., Any]) -> str | None:
    """Return the name under which `function` is a method of tensors, if it is one."""
    if getattr(function, "__objclass__", None) is torch.Tensor.__base__:
        return function.__name__
    return _python_methods().get(function)


@functools.cache
def _python_methods() -> dict[Any, str]:
    members = reversed([*vars(torch.Tensor).items()])  # so that a method's first name wins
    return {value: name for name, value in members if callable(value)}


def plain_method(name: str) -> str:
    """Spell an operator as its method: `__add__` is `add`, and `__iadd__` is `add_`."""
    if not (name.startswith("__") and name.endswith("__")):
        return name
    name = name[2:-2]
    return (
        f"{name[1:]}_" if name[0] == "i" and name[1:] in _IN_PLACE else _OPERATORS.get(name, name)
    )
