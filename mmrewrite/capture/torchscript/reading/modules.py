"""Plain modules that stand in for scripted ones during a capture, and share their tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from mmrewrite.capture.sizes.derived_sizes import untraced
from mmrewrite.capture.torchscript.reading.decompiler import decompile
from mmrewrite.rewriters.variables import ScriptAttributes
from mmrewrite.torch_compat import script_graphs
from mmrewrite.torch_compat.tracing import members_of


class Unscripted(nn.Module):
    """Has the tensors, submodules and attributes of `scripted`, and its methods in Python.

    `made` has what already stands for a module or a parameter, so that tied ones stay tied.
    """

    def __init__(self, scripted: torch.jit.ScriptModule, made: dict[int, Any]):
        super().__init__()
        self._scripted = lambda: scripted  # as an attribute, it would be a submodule
        self.training = getattr(scripted, "training", False)
        parameters, buffers, children = members_of(self)
        for name, tensor in members_of(scripted)[0].items():
            if id(tensor) not in made:  # those of a loaded module are plain tensors
                is_ready = tensor is None or isinstance(tensor, nn.Parameter)
                made[id(tensor)] = tensor if is_ready else nn.Parameter(tensor, False)
            parameters[name] = made[id(tensor)]
        buffers.update(members_of(scripted)[1].items())
        for name, child in members_of(scripted)[2].items():
            children[name] = unscripted(child, made)
        for name, value in ScriptAttributes(scripted).items():
            if name not in parameters and name not in buffers:
                vars(self)[name] = value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("forward")(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "_scripted" or name.startswith("__"):
                raise
        scripted = self._scripted()
        if method := script_graphs.method_of(scripted, name):
            return functools.partial(_call_method, scripted, method, self)
        return getattr(scripted, name)

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(members_of(self)[2].values())

    def __getitem__(self, key: Any) -> Any:
        return members_of(self)[2][key] if isinstance(key, str) else list(self)[key]

    def __len__(self) -> int:
        return len(members_of(self)[2])

    def __bool__(self) -> bool:
        return True


def unscripted(module: torch.jit.ScriptModule, made: dict[int, Any]) -> Unscripted:
    """Return the module that stands for `module`."""
    if id(module) not in made:
        made[id(module)] = Unscripted(module, made)
    return made[id(module)]  # type: ignore[no-any-return]


def call_script(script: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a scripted function or method in Python."""
    if isinstance(script, torch.ScriptMethod):  # of a module that is no submodule of the model
        with untraced():
            owner = unscripted(script_graphs.wrapped(script.owner), {})
        args = (owner, *args)
    return _call(script, args, kwargs)


def _call_method(self: nn.Module, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A refusal takes the name of the submodule from `self`, which is the scripted one."""
    return _call(method, args, kwargs)


def _call(script: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Convert the arguments as TorchScript does, and fill in the defaults."""
    parameters = script.schema.arguments
    rest = [kwargs.get(each.name, each.default_value) for each in parameters[len(args) :]]
    given = [_as(each.type, x) for each, x in zip(parameters, [*args, *rest], strict=True)]
    return decompile(script.graph, script.name)(*given)


def _as(kind: script_graphs.Type, value: Any) -> Any:
    name = kind.kind()
    if name == "OptionalType" and value is not None:
        return _as(kind.getElementType(), value)
    if name == "ListType" and type(value) in (tuple, list, torch.Size):
        return [_as(kind.getElementType(), item) for item in value]
    if name == "TupleType" and type(value) in (list, torch.Size):
        return tuple(map(_as, kind.elements(), value))
    if name in ("IntType", "FloatType") and isinstance(value, torch.Tensor):
        value = value.item()
    return torch.sym_float(value) if name == "FloatType" else value
