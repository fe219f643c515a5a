"""Run probes on a GPU as safely as on a CPU."""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

# Operators whose CUDA kernels assert on the values that they are given.
_ASSERTING = {
    "_assert_async", "_embedding_bag", "_embedding_bag_forward_only", "_index_put_impl",
    "_unsafe_index", "bernoulli", "binary_cross_entropy", "embedding", "embedding_bag",
    "embedding_renorm", "gather", "index", "index_add", "index_copy", "index_fill", "index_put",
    "index_reduce", "index_select", "masked_scatter", "max_unpool2d", "max_unpool3d",
    "multi_margin_loss", "multinomial", "nll_loss2d_forward", "nll_loss_forward", "one_hot",
    "poisson", "put", "repeat_interleave", "scatter", "scatter_add", "scatter_reduce", "take",
}  # fmt: skip


def gpus_in_use() -> range:
    """Return the GPUs' indices, or none if CUDA hasn't been started."""
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


def wait_for_gpu() -> None:
    """Wait for queued GPU work, if there can be any."""
    if gpus_in_use():
        torch.cuda.synchronize()


def raising_on_bad_indices() -> AbstractContextManager[object]:
    """Return a context in which a bad index on a GPU raises, and spoils no later call."""
    return _RehearseOnCpu() if gpus_in_use() else contextlib.nullcontext()


class _RehearseOnCpu(TorchDispatchMode):
    """An index out of range on a GPU fails every later call in the process. A CPU only raises."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (args, kwargs or {})
        if func.__name__.partition(".")[0].rstrip("_") in _ASSERTING and any(
            isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in pytree.tree_leaves(given)
        ):
            copies = pytree.tree_map_only(torch.Tensor, lambda t: t.to("cpu", copy=True), given)
            with contextlib.suppress(NotImplementedError):  # a dtype that only the GPU has
                func(*copies[0], **copies[1])
        return func(*given[0], **given[1])
