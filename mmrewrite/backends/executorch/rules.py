"""Avoid what ExecuTorch's own decompositions and kernels break."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import aten, decomposition, known
from mmrewrite.torch_compat.layouts import stride_order

_TWO_PASS_WIDTH = 256  # from this width on, the optimized layer norm takes a stable variance


@decomposition("empty_like.default", backend="executorch", fallback=False)
def empty_as_zeros(call: OperatorCall, x: torch.Tensor, **options: Any) -> torch.Tensor:
    """It would become `empty_permuted`, which has no kernel."""
    return torch.zeros_like(x, **options)


def _crops(call: OperatorCall) -> bool:
    return any(known(amount < 0) for amount in call.pad)


@decomposition("constant_pad_nd", backend="executorch", when=_crops, fallback=False)
def crop_before_padding(call: OperatorCall, x: torch.Tensor, pad: list[int], value: float) -> Any:
    """The kernel rejects a negative amount, which `fold` and cropped FFTs give it too."""
    cuts = [-amount if known(amount < 0) else 0 for amount in pad]
    for back, (before, after) in enumerate(zip(cuts[::2], cuts[1::2], strict=True), 1):
        x = x.narrow(-back, before, x.shape[-back] - before - after)
    amounts = [amount + cut for amount, cut in zip(pad, cuts, strict=True)]
    return torch.constant_pad_nd(x, amounts, value)


def _has_signed_integers(call: OperatorCall) -> bool:
    is_whole = isinstance(call.other, (int, torch.SymInt)) or (
        torch.is_tensor(call.other) and not call.other.is_floating_point()
    )
    return is_whole and call.input.dtype.is_signed and not call.input.is_floating_point()


@decomposition(
    "remainder.Tensor remainder.Scalar", "executorch", when=_has_signed_integers, fallback=False
)
def remainder_with_sign_of_divisor(call: OperatorCall, x: torch.Tensor, divisor: Any) -> Any:
    """Of integers the kernel gives C's remainder, which has the sign of the dividend."""
    rest = call.op(x, divisor)
    return torch.where(rest.sign() * divisor < 0, rest + divisor, rest)


def _may_be_empty(call: OperatorCall) -> bool:
    return not all(known(size > 0) for size in call.tensors[0].shape)


@decomposition("stack.default", backend="executorch", when=_may_be_empty, fallback=False)
def stack_of_empty_tensors(call: OperatorCall, tensors: list[torch.Tensor], dim: int = 0) -> Any:
    """The kernel leaves out tensors with no elements, so its result lacks their axis."""
    joined = torch.cat([each.unsqueeze(dim) for each in tensors], dim)
    return joined.reshape(joined.numel()).view(joined.shape)


@decomposition("group_norm instance_norm", backend="executorch", fallback=False)
def center_before_norm(call: OperatorCall, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The kernels' variance is E[x²] - E[x]², which is inexact far from 0, and NaN on flat data."""
    if call.op is aten.group_norm.default:
        groups = x.unflatten(1, (call.num_groups, -1))
        centered = (groups - groups.mean(list(range(2, groups.ndim)), True)).flatten(1, 2)
    elif call.running_mean is None:
        centered = x - x.mean(list(range(2, x.ndim)), True)
    else:
        return NotImplemented
    return call.op(centered, *args, **kwargs)


def _is_narrow(call: OperatorCall) -> bool:
    return not known(math.prod(call.normalized_shape) >= _TWO_PASS_WIDTH)


@decomposition("layer_norm", backend="executorch", when=_is_narrow, fallback=False)
def shift_before_layer_norm(
    call: OperatorCall, x: torch.Tensor, shape: list[int], *args: Any, **kwargs: Any
) -> Any:
    """As `center_before_norm`. Among so few values, the first is near enough to the mean."""
    first: Any = (..., *[slice(1)] * len(shape))
    return call.op(x - x[first], shape, *args, **kwargs)


def _is_viewed(node: Node) -> bool:
    """Whether a `view` relies on the strides of this value."""
    return any(
        user.target is aten.view.default
        or (getattr(user.target, "is_view", 0) and _is_viewed(user))
        for user in node.users
    )


def _copied_in_order(node: Node) -> None:
    order, users = stride_order(node.meta["val"]), list(node.users)
    steps: Any = (
        (aten.permute.default, (order,), {}),
        (aten.clone.default, (), {"memory_format": torch.contiguous_format}),
        (aten.permute.default, ([order.index(axis) for axis in range(len(order))],), {}),
    )
    last = node
    for op, args, kwargs in steps:
        with node.graph.inserting_after(last):
            made = node.graph.call_function(op, (last, *args), kwargs)
        made.meta = {**node.meta, "val": op(last.meta["val"], *args, **kwargs)}
        last = made
    for user in users:
        user.replace_input_with(node, last)


@GRAPH_REWRITERS.register_pass("program", backend="executorch", order=900)
def attention_keeps_its_strides(
    rewriter: GraphRewriter, program: torch.export.ExportedProgram
) -> int:
    """Taken apart, attention gives another memory layout, and a `view` after it then fails."""
    target = aten.scaled_dot_product_attention.default
    found = [
        n for n in program.graph.find_nodes(op="call_function", target=target) if _is_viewed(n)
    ]
    for node in found:
        _copied_in_order(node)
    program.graph_module.recompile()
    return len(found)
