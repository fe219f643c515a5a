"""How a traced tensor lies in memory."""

from __future__ import annotations

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true


def stride_order(x: torch.Tensor) -> list[int]:
    """Return the axes from the outermost in memory to the innermost. This adds no guard."""
    strides, axes = x.stride(), range(x.ndim)
    if any(statically_known_true(n == 0) for n in strides):  # broadcast axes have no place
        return list(axes)
    return sorted(axes, key=lambda a: sum(statically_known_true(n > strides[a]) for n in strides))


def as_complex(pairs: torch.Tensor) -> torch.Tensor:
    """`view_as_complex`, whatever the strides."""
    return torch.view_as_complex(pairs.clone(memory_format=torch.contiguous_format))


def laid_out(x: torch.Tensor, like: object) -> torch.Tensor:
    """Give `x` the order in memory that `like` has, on which a later `view` may rely."""
    if not isinstance(like, torch.Tensor) or x.ndim != like.ndim:
        return x
    order = stride_order(like)
    if _is_dense(x, order):
        return x
    if x.is_complex():
        x, order = torch.view_as_real(x), [*order, x.ndim]
    x = x.permute(order).clone(memory_format=torch.contiguous_format)
    x = x.permute([order.index(axis) for axis in range(x.ndim)])
    return torch.view_as_complex(x) if like.is_complex() else x


def _is_dense(x: torch.Tensor, order: list[int]) -> bool:
    step = 1
    for axis in reversed(order):
        size, stride = x.shape[axis], x.stride(axis)
        if not (statically_known_true(size == 1) or statically_known_true(stride == step)):
            return False
        step *= size
    return True
