"""Places where a model hands a size or a tensor's value to Python, which would fix it for good."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from mmrewrite.capture.control_flow.subgraphs.size_facts import expr_of
from mmrewrite.rules.operators.common import capture, static
from mmrewrite.torch_compat.fake_kernels import is_fake, is_traced, is_tracing_model
from mmrewrite.torch_compat.tracing import storage_of


@capture("torch.equal torch.Tensor.equal")
def equal_as_graph(origin: Any, a: torch.Tensor, other: torch.Tensor) -> Any:
    if not is_traced(a, other):
        return NotImplemented
    return a.shape == other.shape and (a == other).all().item()


@capture("torch.allclose torch.Tensor.allclose")
def allclose_as_graph(origin: Any, *args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item() if is_traced(args) else NotImplemented


@capture("torch.nn.functional.one_hot")
def one_hot_any_width(origin: Any, tensor: torch.Tensor, num_classes: Any = -1) -> Any:
    if not is_traced(tensor) or (static(num_classes) and num_classes != -1):
        return NotImplemented
    num_classes = tensor.max() + 1 if static(num_classes) else num_classes
    count = num_classes.item() if isinstance(num_classes, torch.Tensor) else num_classes
    return (tensor.unsqueeze(-1) == torch.arange(count, device=tensor.device)).long()


@capture("torch.narrow torch.Tensor.narrow")
def narrow_at_tensor(origin: Any, input: torch.Tensor, dim: int, start: Any, length: Any) -> Any:
    if not isinstance(start, torch.Tensor) or not is_traced(start):
        return NotImplemented
    start = torch.where(start < 0, start + input.shape[dim], start)
    return input.index_select(dim, torch.arange(length, device=input.device) + start)


@capture("torch.distributions.Distribution.__init__")
def distribution_unvalidated(origin: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """Validation asks whether the parameters are in range, and a file can't raise an error."""
    origin(self, *args[:2], **{**kwargs, "validate_args": False})


@capture("torch.Tensor.__deepcopy__")
def deep_copy_as_clone(origin: Any, x: torch.Tensor, memo: Any) -> Any:
    """Only while the model runs: torch's own copies of a program are left alone."""
    return x.clone() if is_traced(x) and is_tracing_model() else NotImplemented


@dataclass(frozen=True)
class _Address:
    """Can be compared with another. A kernel that wants the memory gets no number to misuse."""

    storage: int | None
    offset: str

    def __index__(self) -> int:
        raise TypeError("Cannot access data pointer of a tensor that is being traced.")


@capture("torch.Tensor.data_ptr")
def address_for_comparing(origin: Any, x: torch.Tensor) -> Any:
    """Attention layers compare addresses to learn whether query and key are one tensor."""
    if not is_fake(x) or not is_tracing_model():
        return NotImplemented
    return _Address(storage_of(x), str(expr_of(x.storage_offset())))


@capture("torch.Tensor.__getitem__ torch.Tensor.__setitem__")
def byte_mask_as_bool(origin: Any, x: torch.Tensor, index: Any, *value: Any) -> Any:
    """PyTorch still takes uint8 for a mask, though not while it traces."""
    items = index if isinstance(index, tuple) else (index,)
    are_bytes = [isinstance(item, torch.Tensor) and item.dtype is torch.uint8 for item in items]
    if not any(are_bytes):
        return NotImplemented
    masks = (item.bool() if byte else item for item, byte in zip(items, are_bytes, strict=True))
    return origin(x, tuple(masks), *value)


@capture("torch.unravel_index")
def unravel_any_shape(origin: Any, indices: torch.Tensor, shape: Any) -> Any:
    sizes = list(shape) if isinstance(shape, (list, tuple)) else [shape]
    if not is_traced(sizes):
        return NotImplemented
    coordinates = []
    for size in reversed(sizes):
        coordinates.append(indices.long() % size)
        indices = indices.long() // size
    return tuple(reversed(coordinates))


@capture("torch._shape_as_tensor")
def shape_as_tensor(origin: Any, x: torch.Tensor) -> torch.Tensor:
    """The kernel reads the sizes as plain numbers."""
    return torch.tensor(list(x.shape), dtype=torch.int64, device="cpu")
