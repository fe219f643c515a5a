"""Avoid the calls that litert-torch refuses, or converts into something else."""

from __future__ import annotations

import functools
from typing import Any

import torch

from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rewriters.operators import OPERATOR_REWRITERS
from mmrewrite.rules.operators.common import INF, aten

rule = functools.partial(OPERATOR_REWRITERS.register_decomposition, backend="litert")


@rule("add.Tensor add.Scalar sub.Tensor sub.Scalar", when=lambda call: call.alpha != 1)
def alpha_as_product(call: OperatorCall, x: torch.Tensor, y: Any, alpha: Any) -> Any:
    """add(x, y, alpha=a) = x + a * y. Its lowerings take no `alpha`."""
    return call.op(x, y * alpha)


@rule("bitwise_xor.Tensor __xor__.Tensor logical_xor.default")
def xor_as_comparison(call: OperatorCall, x: torch.Tensor, y: torch.Tensor) -> Any:
    """x ^ y = (x != y) on truth values, for which the file has no XOR."""
    if call.op is not aten.logical_xor.default and {x.dtype, y.dtype} != {torch.bool}:
        return NotImplemented
    return x.bool() != y.bool()


@rule("sort.default sort.stable", when=lambda call: call.input.ndim)
def sort_by_topk(call: OperatorCall, x: torch.Tensor, *_: Any, **__: Any) -> Any:
    """sort(x) = topk(x, k=all). LiteRT has only that, and it keeps ties in order."""
    keys = x if x.is_floating_point() else x.int()
    if not call.descending:
        keys = -keys if x.is_floating_point() else -1 - keys  # the least integer has no negative
    order = keys.topk(x.shape[call.dim], call.dim)[1]
    return x.gather(call.dim, order), order


@rule("scatter_add.default", when=lambda call: call.input.ndim)
def scatter_by_comparison(
    call: OperatorCall, x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor
) -> Any:
    """y[i] = x[i] + sum_j source[j] (index[j] == i). The kernel refuses the converter's scatter."""
    dim %= x.ndim
    others = [size for axis, size in enumerate(x.shape) if axis != dim]
    if others != [size for axis, size in enumerate(index.shape) if axis != dim]:
        return NotImplemented
    source = source[tuple(map(slice, index.shape))]
    hits = index.unsqueeze(-1) == torch.arange(x.shape[dim], device=x.device)
    sums = torch.where(hits, source.unsqueeze(-1), 0).sum(dim).movedim(-1, dim)
    return (x + sums).to(x.dtype)


@rule("upsample_bilinear2d.vec upsample_nearest2d.vec", when=lambda call: call.scale_factors)
def resize_by_the_given_scale(call: OperatorCall, x: torch.Tensor, *args: Any) -> Any:
    """Its kernels step by the ratio of the sizes, which is not the scale if a size is rounded."""
    sizes = [size * scale for size, scale in zip(x.shape[2:], call.scale_factors, strict=True)]
    if all(size == int(size) for size in sizes):
        return NotImplemented
    options = args[1:-1]  # `align_corners`, if it has that
    return call.op.overloadpacket.default(x, list(map(int, sizes)), *options, *call.scale_factors)


@rule("scaled_dot_product_attention.default", when=lambda call: call.attn_mask is not None)
def attend_to_nothing(call: OperatorCall, *args: Any, **kwargs: Any) -> Any:
    """A query whose keys are all masked gives 0. The converter's softmax makes that NaN."""
    mask = call.attn_mask if call.attn_mask.dtype == torch.bool else call.attn_mask != -INF
    return torch.where(mask.any(-1, keepdim=True), call.op(*args, **kwargs), 0.0)
