"""Make inputs of other sizes from an example, without making them invalid."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from mmrewrite.capture.signature import is_integer
from mmrewrite.runtime.signature import Signature, Sizes


def resized(
    signature: Signature, tensors: Sequence[torch.Tensor], sizes: Sizes
) -> list[torch.Tensor]:
    """Cut or repeat each dynamic axis, alike in every input, so that rows stay together."""
    before = signature.sizes_of(tensors)
    results = []
    for spec, example in zip(signature.inputs, tensors, strict=True):
        tensor = example
        for dim, size in enumerate(spec.shape_at(sizes)):
            tensor = resized_along(tensor, dim, size)
        if _are_offsets(example) and len(tensor) > 1:
            tensor = _as_offsets(tensor, int(example[-1]), before, sizes)
        results.append(
            _in_bounds(tensor, before, sizes).clone(memory_format=torch.contiguous_format)
        )
    return results


def resized_along(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    """Cut or repeat one axis."""
    length = tensor.shape[dim]
    if size <= length:
        return tensor.narrow(dim, 0, size)
    if length == 0:
        return tensor.new_ones((*tensor.shape[:dim], size, *tensor.shape[dim + 1 :]))
    steps = torch.arange(size, device=tensor.device)
    if is_integer(tensor.dtype) and length > 2 and bool((tensor.diff(dim=dim) == 1).all()):
        steps = steps.view([size if axis == dim else 1 for axis in range(tensor.dim())])
        return tensor.narrow(dim, 0, 1) + steps.to(tensor.dtype)  # positions go on counting
    return tensor.index_select(dim, steps % length)


def _are_offsets(tensor: torch.Tensor) -> bool:
    """Whether it ascends from 0, as the starts of bags do, and doesn't merely count."""
    if tensor.ndim != 1 or len(tensor) < 2 or tensor.dtype not in (torch.int32, torch.int64):
        return False
    return bool(tensor[0] == 0 and (tensor.diff() >= 0).all() and (tensor.diff() > 1).any())


def _as_offsets(tensor: torch.Tensor, end: int, before: Sizes, after: Sizes) -> torch.Tensor:
    """Put offsets back in order. If they ended where an axis does, they still do."""
    tensor = tensor.sort().values
    for name in [name for name in before if before[name] == end][:1]:
        tensor = tensor * after[name] // end
        tensor[-1] = after[name]
    return tensor


def _in_bounds(tensor: torch.Tensor, before: Sizes, after: Sizes) -> torch.Tensor:
    """Integers that could be indices into an axis, or lengths along it, shrink with that axis."""
    if not is_integer(tensor.dtype) or not tensor.numel() or tensor.dtype is torch.uint8:
        return tensor
    top = int(tensor.max())
    shrunk = [name for name in before if after[name] < top <= before[name] and top > 1]
    if not shrunk:
        return tensor
    name = min(shrunk, key=before.__getitem__)
    is_length = top == before[name] or int(tensor.min()) > 0
    return tensor.clamp(max=max(after[name] - (not is_length), 0))
