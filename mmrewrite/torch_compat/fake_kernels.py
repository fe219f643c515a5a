"""Fake tensors, and the fake kernels that give an operator's result shapes while it is traced."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

Function = Callable[..., Any]


def is_recording() -> bool:
    """Whether operators are being recorded as nodes, and not only run for their shapes."""
    if getattr(torch.utils._python_dispatch._get_current_dispatch_mode(), "records", False):
        return True
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_traced(*values: object) -> bool:
    """Whether `torch.export` is tracing and any of `values` is a tensor or size without a value."""
    return torch.compiler.is_exporting() and any(
        isinstance(value, (FakeTensor, torch.SymInt, torch.SymFloat))
        for value in torch.utils._pytree.tree_leaves(values)
    )


def _tracer() -> Any:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return getattr(get_proxy_mode(), "tracer", None)


def is_tracing_model() -> bool:
    """Whether the model itself is being traced, as against torch working on its program."""
    return _tracer() is not None


def node_of(tensor: torch.Tensor) -> torch.fx.Node | None:
    """Return the node that holds a tensor's present value, if it is being traced."""
    slot = _tracer().tensor_tracker.get(tensor) if is_tracing_model() else None
    return slot.proxy.node if slot else None


def traced_attribute(node: torch.fx.Node) -> Any:
    """Return what a `get_attr` node of the trace under way stands for."""
    return operator.attrgetter(str(node.target))(_tracer().root)


def keep_constants_in_use() -> None:
    """torch drops an unused `detach` from the trace, and then fails on a constant with no user."""
    aten = torch.ops.aten
    for node in _tracer().graph.find_nodes(op="get_attr") if is_tracing_model() else ():
        if node.users and all(user.target is aten.detach.default for user in node.users):
            alias = node.graph.call_function(aten.alias.default, (node,))
            alias.meta = dict(next(iter(node.users)).meta)


def is_in_graph(tensor: torch.Tensor) -> bool:
    """Whether a graph is being recorded, and has a node for this tensor."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return (mode := get_proxy_mode()) is not None and tensor in mode.tracer.tensor_tracker


def is_fake(value: object) -> bool:
    """Whether `value` is a fake tensor."""
    return isinstance(value, FakeTensor)


def rebind(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Do `tensor.data = value` while tracing. A real tensor is only recorded as `value`."""
    tracked = _tracer().tensor_tracker
    tracked[tensor] = tracked[value]
    if isinstance(tensor, FakeTensor) and isinstance(value, FakeTensor):
        tensor.data, tensor.constant = value, value.constant


def is_data_dependent(*sizes: int | torch.SymInt) -> bool:
    """Whether any of `sizes` is one that only the data will tell."""
    return bool(free_unbacked_symbols(sizes))


def new_size() -> Any:
    """Return a size that only the data will tell. For use in a rule's `shapes` function."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return torch._library.fake_impl.allocate_size(mode.shape_env)


def counting_from_zero(origin: Function) -> Function:
    """Wrap the older call for a data-dependent size, which assumes at least 2 unless it is told."""
    return lambda context, **bounds: context.new_dynamic_size(**bounds)


def with_fake_kernels(kernels: Mapping[OpOverload, Function], origin: Function) -> Function:
    """Wrap the fake mode's dispatch, so that it asks `kernels` for the shapes of results first.

    PyTorch's own fix a dynamic size at the example's, or ask for data, in the operators that need
    this. A kernel declines with NotImplemented. It is never recorded: the graph keeps the operator.
    """

    def dispatch(mode: FakeTensorMode, op: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
        if op in kernels:
            with mode:
                result = kernels[op](*args, **kwargs)
            if result is not NotImplemented:
                return result
        return origin(mode, op, types, args, kwargs)

    return dispatch


def with_fake_composite(kernel: Function, origin: Function) -> Function:
    """Likewise wrap a composite kernel, which runs before the fake mode sees its operator."""

    def composite(*args: Any, **kwargs: Any) -> Any:
        is_faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        result = kernel(*args, **kwargs) if is_faking and not is_recording() else NotImplemented
        return origin(*args, **kwargs) if result is NotImplemented else result

    return composite
