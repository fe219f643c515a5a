"""Find PyTorch's operators, read their schemas, and stand in for them while a model is traced."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily

__all__ = ["OpOverload", "unset_fake_temporarily"]

StandIn = Callable[..., Any]  # returns NotImplemented to leave the call to the operator

# What a decomposition returns to keep its operator whole, as there is a translation for it.
KEEP = object()

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Parameter(NamedTuple):
    name: str
    default: Any
    keyword_only: bool


def overloads_of(target: object) -> tuple[Any, ...]:
    """Return the overloads that `target` stands for, or () if there is no such operator.

    A name is `[namespace::]operator[.overload]`. Without an overload it means all those that
    write to no argument.
    """
    if isinstance(target, OpOverload):
        return (target,)
    if isinstance(target, str):
        namespace, name, overload = split_name(target)
        target = getattr(getattr(torch.ops, namespace), name, None)
        if overload and isinstance(target, OpOverloadPacket):
            return (getattr(target, overload),) if overload in target.overloads() else ()
    if not isinstance(target, OpOverloadPacket):
        return ()
    found = (getattr(target, name) for name in target.overloads())
    return tuple(
        op
        for op in found
        if not op._schema.is_mutable and torch._C._dispatch_has_kernel(op.name())
    )


def split_name(target: str) -> tuple[str, str, str]:
    """Read `sort`, `aten::sort.stable`, `aten.sort.stable` or `torch.ops.aten.sort.stable`."""
    if target.startswith(("torch.ops.", "aten.", "prims.")):
        target = target.removeprefix("torch.ops.").replace(".", "::", 1)
    namespace, _, rest = target.rpartition("::")
    name, _, overload = rest.partition(".")
    return namespace or "aten", name, overload


def operator_names(namespace: str) -> set[str]:
    prefix = f"{namespace}::"
    names = torch._C._dispatch_get_all_op_names()
    found = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
    return found | {name.partition(".")[0] for name in found}


@functools.cache
def parameters_of(op: Any) -> tuple[Parameter, ...]:
    return tuple(Parameter(a.name, a.default_value, a.kwarg_only) for a in op._schema.arguments)


def writes_or_is_random(op: Any) -> bool:
    return bool(op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags)


def is_recording() -> bool:
    """Tell the run that records a decomposition from the one that only works out its shapes."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_traced(*values: object) -> bool:
    """Whether `torch.export` is tracing and any of `values` is a tensor or size without a value."""
    return torch.compiler.is_exporting() and any(
        isinstance(value, (FakeTensor, torch.SymInt, torch.SymFloat))
        for value in torch.utils._pytree.tree_leaves(values)
    )


def has_fakes(values: Sequence[Any]) -> bool:
    return any(isinstance(v, FakeTensor) for v in torch.utils._pytree.tree_leaves(values))


def new_size() -> Any:
    """Return a size that only the data will tell. For use in a rule's `shapes` function."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return torch._library.fake_impl.allocate_size(mode.shape_env)


@contextlib.contextmanager
def standing_in(stand_ins: Mapping[Any, StandIn]) -> Iterator[None]:
    """Work out the results' shapes with `stand_ins` wherever tracing meets their operators.

    PyTorch's own shape functions fix a dynamic size at the example's, or ask for data, in the
    operators that need this. A stand-in is never recorded: the graph keeps the operator.
    """
    plain = FakeTensorMode._dispatch_impl

    def dispatch(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if op in stand_ins:
            with mode:
                result = stand_ins[op](*args, **kwargs)
            if result is not NotImplemented:
                return result
        return plain(mode, op, types, args, kwargs)

    with contextlib.ExitStack() as undo:
        FakeTensorMode._dispatch_impl = dispatch
        undo.callback(setattr, FakeTensorMode, "_dispatch_impl", plain)
        for op, stand_in in stand_ins.items():
            if op.has_kernel_for_dispatch_key(_COMPOSITE):
                undo.enter_context(_composite_replaced(op, stand_in))
        yield


@contextlib.contextmanager
def _composite_replaced(op: Any, stand_in: StandIn) -> Iterator[None]:
    """A composite operator is taken apart before it reaches the fake mode, so catch it earlier."""
    before = op.py_kernels.get(_COMPOSITE)
    plain = before or functools.partial(op._op_dk, _COMPOSITE)
    in_force = True  # a decomposition table made meanwhile keeps hold of `kernel`

    def kernel(*args: Any, **kwargs: Any) -> Any:
        faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        if in_force and faking and not is_recording():
            result = stand_in(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return plain(*args, **kwargs)

    op.py_kernels[_COMPOSITE] = kernel
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        in_force = False
        op.py_kernels.pop(_COMPOSITE, None)
        if before is not None:
            op.py_kernels[_COMPOSITE] = before
        op._dispatch_cache.clear()
