"""PyTorch's own decompositions, and what a decomposition needs of the tracer."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from mmrewrite.torch_compat.operators import COMPOSITE

Function = Callable[..., Any]


@functools.cache
def core_decompositions() -> dict[Any, Function]:
    """Return what brings a program down to Core ATen, which a runtime's converter applies too."""
    return torch.export.default_decompositions().materialize()


@functools.cache
def further_decompositions() -> dict[Any, Function]:
    """Return torch's references for other operators, and the way from their primitives to ATen."""
    found = {
        op: step
        for op, step in torch._decomp.decomposition_table.items()
        if isinstance(op, OpOverload)
        and op.namespace == "aten"
        and not (op._schema.is_mutable or op.has_kernel_for_dispatch_key(COMPOSITE))
    }
    prims = (op for op in vars(torch._prims).values() if isinstance(op, OpOverload))
    return found | {op: op.impl_aten for op in prims if hasattr(op, "impl_aten")}


def functional_variant(op: Any) -> Any:
    """Return `add` for `add_`. Any other operator is its own."""
    if not isinstance(op, OpOverload) or not op._schema.is_mutable:
        return op
    packet = getattr(torch.ops.aten, op._opname.removesuffix("_"), None)
    return getattr(packet, op._overloadname, op)


@contextlib.contextmanager
def on_the_side(values: Sequence[object]) -> Iterator[None]:
    """Run operators on these fake tensors without recording them, or the sizes that they make."""
    mode = torch._guards.detect_fake_mode(values)
    with contextlib.ExitStack() as stack:
        stack.enter_context(disable_proxy_modes_tracing())
        if mode is not None and mode.shape_env is not None:
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


@contextlib.contextmanager
def without_tracing() -> Iterator[None]:
    """Compute with real tensors in the middle of a decomposition."""
    with _disable_current_modes(), no_python_dispatcher():
        yield


def lifted(constant: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Bring a tensor that was computed without tracing into the graph."""
    return torch.ops.aten.lift_fresh.default(constant).to(device)


class Dispatching(TorchDispatchMode):
    """Hands each call to `handle(op, args, kwargs)`, which may enter the mode again."""

    records = True  # so that no rule's `shapes` hides what an operator is made of

    def __init__(self, handle: Function):
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(op, args, kwargs or {})


def scan(
    step: Function,
    state: Sequence[torch.Tensor],
    rows: torch.Tensor,
    others: Sequence[torch.Tensor | torch.SymInt],
) -> list[torch.Tensor]:
    """Record `step(*state, row, *others)` for each row as one loop. It may read nothing else."""
    return list(scan_operator()(step, list(state), [rows], tuple(others)))


def scan_operator() -> Any:
    """Return the operator of a loop with a known number of steps."""
    from torch._higher_order_ops.scan import scan_op

    return scan_op


def largest_size(size: int | torch.SymInt) -> int | None:
    """Return the most that a size can be, or None if it has no bound."""
    if isinstance(size, int):
        return size
    node: Any = size.node
    bound = node.shape_env.bound_sympy(node.expr).upper
    return int(bound) if bound < 2**62 else None
