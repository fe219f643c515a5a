"""See each operator call of an eager run, below every torch function mode."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeGuard

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mmrewrite.torch_compat.operators import bind, written_arguments
from mmrewrite.torch_compat.tracing import storage_of

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class WatchWrites(TorchDispatchMode):
    """Calls `before_write(tensor)` ahead of each in-place write to one of `tensors`."""

    def __init__(self, tensors: Iterable[torch.Tensor], before_write: Callable[[Any], None]):
        super().__init__()
        self.watched: dict[int | None, list[torch.Tensor]] = {}
        for tensor in dense_tensors(list(tensors)):
            self.watched.setdefault(storage_of(tensor), []).append(tensor)
        self.before_write = before_write

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for written in dense_tensors(written_arguments(func, args, kwargs)):
            for tensor in self.watched.get(storage_of(written), ()):
                self.before_write(tensor)
        return func(*args, **kwargs)


class Call(NamedTuple):
    """One call of an operator."""

    operator: torch._ops.OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """The name without an overload, or the mark of a form that works in place."""
        return _short_name(self.operator.__name__)

    @property
    def named(self) -> dict[str, Any]:
        """The arguments by name, defaults included."""
        return bind(self.operator, self.args, self.kwargs)

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The dense tensors among the arguments."""
        return dense_tensors((*self.args, *self.kwargs.values()))

    @property
    def writes(self) -> bool:
        """Whether the operator writes to an argument."""
        return bool(self.operator._schema.is_mutable)

    def run(self) -> Any:
        """Call the operator, and return its result."""
        return self.operator(*self.args, **self.kwargs)

    def mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Call:
        """The same call on other tensors, which `change` gives in the order of `tensors`."""

        def changed(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return change(value)
            return type(value)(map(changed, value)) if isinstance(value, (list, tuple)) else value

        args = changed(self.args)
        return Call(self.operator, args, {name: changed(x) for name, x in self.kwargs.items()})

    def with_arguments(self, /, **changed: Any) -> Call:
        """Return the same call with some positional arguments replaced, by name."""
        names = [each.name for each in self.operator._schema.arguments]
        args = [changed.get(name, value) for name, value in zip(names, self.args, strict=False)]
        return Call(self.operator, tuple(args), self.kwargs)


@functools.cache
def _short_name(name: str) -> str:
    return name.partition(".")[0].rstrip("_")


def is_operator(target: object) -> TypeGuard[torch._ops.OpOverload]:
    """Whether `target` is an overload of an operator."""
    return isinstance(target, torch._ops.OpOverload)


def dense_tensors(value: Any) -> list[torch.Tensor]:
    """The dense tensors in an operator's arguments or result."""
    found = []
    for item in value if isinstance(value, (list, tuple)) else [value]:
        if type(item) in _PLAIN:
            if item.layout is torch.strided and not item.is_nested:
                found.append(item)
        elif isinstance(item, (list, tuple)):
            found += dense_tensors(item)
    return found


class Intercept(TorchDispatchMode):
    """Has `handle(call)` give the result of each operator call."""

    def __init__(self, handle: Callable[[Call], Any]):
        super().__init__()
        self.handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(Call(func, tuple(args), kwargs or {}))


def is_vmapped(tensor: torch.Tensor) -> bool:
    """Whether `tensor` stands for a batch of tensors, inside `torch.vmap`."""
    return torch._C._functorch.is_batchedtensor(tensor)
