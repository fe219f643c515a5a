"""What torch's operator objects know about themselves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._pytree import tree_leaves

from mmrewrite.torch_compat.overloads import overload_names

Function = Callable[..., Any]

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def qualified_name(operator: Any) -> str:
    """Return "aten::add" for `torch.ops.aten.add` or any of its overloads."""
    return str(getattr(operator, "overloadpacket", operator)._qualified_op_name)


def functional_overloads(packet: OpOverloadPacket) -> list[OpOverload]:
    """Return the overloads that write to no argument."""
    overloads = (getattr(packet, name) for name in packet.overloads())
    return [overload for overload in overloads if not overload._schema.is_mutable]


@functools.cache
def parameters_of(op: OpOverload) -> tuple[tuple[str, Any, bool], ...]:
    """Return each parameter's name, its default, and whether it is keyword-only."""
    return tuple((a.name, a.default_value, a.kwarg_only) for a in op._schema.arguments)


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by name, in the schema's order, with defaults filled in."""
    return {
        name: args[index] if index < len(args) else kwargs.get(name, default)
        for index, (name, default, _) in enumerate(parameters_of(op))
    }


def written_arguments(op: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the tensors or nodes that a call writes to in place."""
    if not isinstance(op, OpOverload) or not op._schema.is_mutable:
        return []
    given = bind(op, args, kwargs)
    formals = (a for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)
    return [leaf for a in formals for leaf in tree_leaves(given[a.name]) if leaf is not None]


def split_arguments(
    overload: OpOverload, values: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Turn values in the schema's order into a call's `args` and `kwargs`."""
    pairs = list(zip(overload._schema.arguments, values, strict=False))
    return (
        [value for argument, value in pairs if not argument.kwarg_only],
        {arg.name: value for arg, value in pairs if arg.kwarg_only and value is not None},
    )


def run_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run an operator's composite C++ kernel, as `op.decompose` may lead back to a rule."""
    return op._op_dk(COMPOSITE, *args, **kwargs)


def wrap_composite_kernel(
    op: OpOverload, wrap: Callable[[Function], Function]
) -> tuple[Function, Callable[[], None]]:
    """Register `wrap(kernel)` as an operator's composite kernel. Return `kernel`, and the undo."""
    before = op.py_kernels.get(COMPOSITE)
    kernel = before or functools.partial(run_composite, op)

    def register(function: Function | None) -> None:
        op.py_kernels.pop(COMPOSITE, None)
        if function:
            op.py_kernels[COMPOSITE] = function
        op._dispatch_cache.clear()

    register(wrap(kernel))
    return kernel, functools.partial(register, before)


def operator_names(namespace: str) -> set[str]:
    """Return the names of a namespace's operators, without overloads."""
    return {name for name in overload_names(namespace) if "." not in name}


def argument_names(operator: object) -> list[str]:
    """Return the names in an operator's schema, or `*args` if it has none."""
    schema = getattr(operator, "_schema", None)
    return [argument.name for argument in schema.arguments] if schema else ["*args"]


def may_return_its_argument(operator: object) -> bool:
    """Whether an operator's result may be its first argument, or a view of that."""
    results = getattr(getattr(operator, "_schema", None), "returns", ())
    return any(result.alias_info is not None for result in results)
