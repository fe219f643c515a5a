"""Operators that look at strides. ONNX has only a tensor's elements, in their logical order."""

from __future__ import annotations

import math
from typing import Any

import torch

from mmrewrite.capture.locations import at, current_line
from mmrewrite.capture.sizes.derived_sizes import example_of
from mmrewrite.errors import ExportError
from mmrewrite.onnx.builder import Builder, Value, constant
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import capture, decomposition, known, static, translation
from mmrewrite.torch_compat.fake_kernels import is_fake


@capture("torch.as_strided torch.Tensor.as_strided", ir="onnx")
def strides_in_memory_order(
    origin: Any, input: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None
) -> Any:
    """Take the strides over a flat view of the tensor that owns the memory."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, has_proxy_slot

    mode = get_proxy_mode()
    if mode is None or not is_fake(input):
        return NotImplemented
    if storage_offset is None and _moves_nothing(input, size, stride):
        return input.view_as(input)
    base = input._base
    is_traced_view = base is not None and has_proxy_slot(base, mode.tracer)
    owner = base if base is not None and is_traced_view and base.dtype is input.dtype else input
    memory = owner if owner.is_contiguous() else owner.permute(_memory_order(owner))
    if not memory.is_contiguous():
        raise ExportError(
            "The model calls as_strided on a tensor with gaps in memory, and a file doesn't have "
            f"what lies in them:{at(current_line())}\n"
            "Call `.contiguous()` before reading the strides, or use `unfold` or indexing."
        )
    start = input.storage_offset() if storage_offset is None else storage_offset
    skipped = owner.storage_offset()
    if memory is owner and known(skipped == 0):  # torch can't write through a view of a view
        return origin(owner, size, stride, start)
    flat = memory.view(-1)
    return origin(flat if known(skipped == 0) else flat.clone(), size, stride, start - skipped)


def _is_in_memory_order(call: OperatorCall) -> bool:
    return call.input.is_contiguous() and known(call.input.storage_offset() == 0)


@decomposition("as_strided_scatter", when=_is_in_memory_order)
def write_through_strides(
    call: OperatorCall, x: torch.Tensor, src: torch.Tensor, size: Any, stride: Any, start: Any
) -> torch.Tensor:
    places = x.new_full((), 0 if start is None else start, dtype=torch.int64)
    for count, step in zip(size, stride, strict=True):
        places = places.unsqueeze(-1) + torch.arange(count, device=x.device) * step
    return x.flatten().scatter(0, places.flatten(), src.flatten()).view(x.shape)


@capture("torch._meta_registrations.meta_copy_")
def copy_into_any_strides(origin: Any, target: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch tests a slice for overlap, and assumes whatever the example says of its width."""
    if static(*target.stride()):
        return NotImplemented
    origin(target.new_empty(target.shape), *args, **kwargs)
    return target


@translation("sym_stride.int")
def stride_from_sizes(g: Builder, x: Value, dim: int) -> Value:
    """A stride is the product of the sizes that lie further in."""
    example, order = g.call.input, _memory_order(g.call.input)
    if not example.permute(order).is_contiguous():
        raise NotImplementedError("A file has no strides for a tensor with gaps in memory.")
    return constant(math.prod(map(x.size, order[order.index(dim % x.ndim) + 1 :])))


def _memory_order(x: torch.Tensor) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    return sorted(range(x.ndim), key=lambda dim: -(example_of(x.stride(dim)) or 0))


def _moves_nothing(x: torch.Tensor, size: Any, stride: Any) -> bool:
    """Libraries mark a layout as channels-last by the strides of axes of size 1."""
    axes = zip(x.shape, size, x.stride(), stride, strict=False)
    is_same = (known(m == n) and (known(m == 1) or known(a == b)) for m, n, a, b in axes)
    return x.ndim == len(size) and all(is_same)
