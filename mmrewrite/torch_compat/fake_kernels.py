"""Stand in for PyTorch's operators while a model is traced."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from mmrewrite.core.threads import one_at_a_time

StandIn = Callable[..., Any]  # returns NotImplemented to leave the call to the operator

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def is_recording() -> bool:
    """Tell the run that records a decomposition from the one that only works out its shapes."""
    if getattr(torch.utils._python_dispatch._get_current_dispatch_mode(), "records", False):
        return True
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_traced(*values: object) -> bool:
    """Whether `torch.export` is tracing and any of `values` is a tensor or size without a value."""
    return torch.compiler.is_exporting() and any(
        isinstance(value, (FakeTensor, torch.SymInt, torch.SymFloat))
        for value in torch.utils._pytree.tree_leaves(values)
    )


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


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

    def dispatch(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if op in stand_ins:
            with mode:
                result = stand_ins[op](*args, **kwargs)
            if result is not NotImplemented:
                return result
        return plain(mode, op, types, args, kwargs)

    with one_at_a_time(), contextlib.ExitStack() as undo:  # the stand-ins are global
        plain = FakeTensorMode._dispatch_impl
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
