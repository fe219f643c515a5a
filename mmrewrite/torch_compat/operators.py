"""What torch's operator objects know about themselves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from mmrewrite.torch_compat.overloads import overload_names

Function = Callable[..., Any]

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def qualified_name(operator: Any) -> str:
    """Return "aten::add" for `torch.ops.aten.add` or any of its overloads."""
    return str(getattr(operator, "overloadpacket", operator)._qualified_op_name)


def functional_overloads(packet: Any) -> list[Any]:
    overloads = (getattr(packet, name) for name in packet.overloads())
    return [overload for overload in overloads if not overload._schema.is_mutable]


def all_arguments(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """List a call's arguments in the order of the operator's schema, with defaults filled in."""
    rest = overload._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def split_arguments(overload: Any, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Undo `all_arguments`."""
    pairs = list(zip(overload._schema.arguments, values, strict=False))
    return (
        [value for argument, value in pairs if not argument.kwarg_only],
        {arg.name: value for arg, value in pairs if arg.kwarg_only and value is not None},
    )


def wrap_composite_kernel(
    op: OpOverload, wrap: Callable[[Function], Function]
) -> tuple[Function, Callable[[], None]]:
    """Register `wrap(kernel)` as an operator's composite kernel. Return `kernel`, and the undo."""
    before = op.py_kernels.get(COMPOSITE)
    kernel = before or functools.partial(op._op_dk, COMPOSITE)

    def register(function: Function | None) -> None:
        op.py_kernels.pop(COMPOSITE, None)
        if function:
            op.py_kernels[COMPOSITE] = function
        op._dispatch_cache.clear()

    register(wrap(kernel))
    return kernel, functools.partial(register, before)


def operator_names(namespace: str) -> set[str]:
    return {name for name in overload_names(namespace) if "." not in name}


def argument_names(operator: Any) -> list[str]:
    schema = getattr(operator, "_schema", None)
    return [argument.name for argument in schema.arguments] if schema else ["*args"]
