"""Dispatch modes that watch or disturb an eager run, below every torch function mode."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

# Operators that only move or select values, and so never round.
_EXACT = {
    "_to_copy", "_unsafe_view", "abs", "amax", "amin", "cat", "clamp", "clamp_max", "clamp_min",
    "clone", "constant_pad_nd", "copy", "cummax", "cummin", "embedding", "flip", "full",
    "full_like", "gather", "hardtanh", "index", "index_put", "index_select", "kthvalue",
    "lift_fresh_copy", "masked_fill", "masked_select", "max", "max_pool2d_with_indices", "maximum",
    "median", "min", "minimum", "mode", "neg", "new_full", "relu", "repeat", "roll",
    "scalar_tensor", "scatter", "sort", "stack", "topk", "tril", "triu", "where",
}  # fmt: skip
# In inference mode, a mode sees linear, matmul and conv2d instead of what they are made of.
_LEFT_FACTOR = {"mm": 0, "bmm": 0, "linear": 0, "matmul": 0, "addmm": 1, "baddbmm": 1}
_CONVOLUTIONS = ("convolution", "conv1d", "conv2d", "conv3d")


def _storage_of(tensor: Any) -> int | None:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage()._cdata if plain and not tensor.is_nested else None


class WatchWrites(TorchDispatchMode):
    """Calls `before_write(tensor)` ahead of each in-place write to one of `tensors`."""

    def __init__(self, tensors: Iterable[torch.Tensor], before_write: Callable[[Any], None]):
        super().__init__()
        self.watched: dict[int | None, list[torch.Tensor]] = {}
        for tensor in tensors:
            self.watched.setdefault(_storage_of(tensor), []).append(tensor)
        self.watched.pop(None, None)
        self.before_write = before_write

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            for index, formal in enumerate(func._schema.arguments):
                if formal.alias_info is not None and formal.alias_info.is_write:
                    given = args[index] if index < len(args) else kwargs.get(formal.name)
                    for leaf in pytree.tree_leaves(given):
                        for tensor in self.watched.get(_storage_of(leaf), ()):
                            self.before_write(tensor)
        return func(*args, **kwargs)


class CountProducts(TorchDispatchMode):
    """`total` is the multiplications in matrix products and convolutions."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__ if func.namespace == "aten" else None
        if name in _LEFT_FACTOR and not result.is_nested:
            self.total += result.numel() * args[_LEFT_FACTOR[name]].shape[-1]
        elif name in _CONVOLUTIONS:
            transposed = name == "convolution" and args[6]
            self.total += (args[0] if transposed else result).numel() * args[1].shape[1:].numel()
        return result


class RoundDifferently(TorchDispatchMode):
    """Computes as another correct runtime might.

    Each inexact result is off by up to `ulps` in the last place, and ties whose order torch leaves
    open are broken at random.
    """

    def __init__(self, ulps: float, seed: int):
        super().__init__()
        self.ulps, self.generator = ulps, torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if name == "topk" and args[0].dim() and func._overloadname == "default":
            return self._topk(func, *args, **kwargs)
        if name == "nms":
            order = self._order(args[0], 0)
            return order[func(args[0][order], args[1][order], *args[2:], **kwargs)]
        result = func(*args, **kwargs)
        if name.rstrip("_") not in _EXACT and not func.is_view and "empty" not in name:
            sums = torch.Tag.pointwise not in func.tags and name.endswith(("mm", "convolution"))
            given = () if func._schema.is_mutable else pytree.tree_leaves((args, kwargs))
            untouchable = {None, *map(_storage_of, given)}  # a result may alias a weight
            for leaf in pytree.tree_leaves(result):
                if _storage_of(leaf) not in untouchable:
                    self.disturb(leaf, sums)
        return result

    def disturb(self, tensor: torch.Tensor, sums: bool = False) -> None:
        """A sum's error goes by its terms, not by its result.

        Round numbers were computed exactly.
        """
        tensor = (
            torch.view_as_real(tensor) if tensor.is_complex() and not tensor.is_conj() else tensor
        )
        if not tensor.is_floating_point() or not tensor.numel() or 0 in tensor.stride():
            return
        is_wide = tensor.element_size() >= 4
        step = torch.finfo(tensor.dtype).eps * (self.ulps if is_wide else 1)
        noise = torch.rand(tensor.shape, generator=self.generator).to(tensor.device) * 2 - 1
        size = tensor.abs().nan_to_num(0, 0)
        size = size + size.mean() / 4 if sums else size
        exact = tensor == (tensor.bfloat16() if is_wide else tensor.round())
        tensor.add_(torch.where(exact, 0, size * noise * step).to(tensor.dtype))

    def _order(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        return torch.randperm(tensor.shape[dim], generator=self.generator).to(tensor.device)

    def _topk(
        self, func: Any, x: torch.Tensor, k: int, dim: int = -1, *rest: Any, **kw: Any
    ) -> Any:
        order = self._order(x, dim)
        values, indices = func(x.index_select(dim, order), k, dim, *rest, **kw)
        return values, order[indices]
