"""Let torch's functions take and return lists whose length is symbolic, and count with bools."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mmrewrite.capture.control_flow.runtime.conditions import is_flag
from mmrewrite.capture.control_flow.runtime.indexing import resolved
from mmrewrite.capture.control_flow.runtime.rows import Rows
from mmrewrite.capture.control_flow.runtime.sequences import (
    ONLY_LOOPED,
    Steps,
    is_dynamic,
    kind_of_number,
)
from mmrewrite.capture.control_flow.subgraphs.regions import Unsupported
from mmrewrite.capture.control_flow.subgraphs.size_facts import expr_of


class ListMode(TorchFunctionMode):
    """Gives torch functions lists of dynamic length as tensors, and flags as numbers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _MAKERS and (made := _MAKERS[func](*args, **kwargs)) is not None:
            return made
        if (
            name in _ARITHMETIC
            and not kwargs
            and any(map(is_flag, args))
            and all(map(_is_number, args))
        ):
            return _ARITHMETIC[name](*(n.long().item() if is_flag(n) else n for n in args))
        if name in ("__getitem__", "__setitem__"):
            args = (*resolved(*args[:2]), *args[2:])
        elif any(isinstance(item, Steps) for item in (*args, *kwargs.values())):
            if name not in _TAKERS:
                return func(*map(_listed, args), **{k: _listed(v) for k, v in kwargs.items()})
            return _TAKERS[name](*args, **kwargs)
        return func(*args, **kwargs)


def _is_number(item: Any) -> bool:
    return is_flag(item) or kind_of_number(item) is not None


def _listed(item: Any) -> Any:
    return [*item] if isinstance(item, Steps) else item


def _stack(tensors: Steps, dim: int = 0) -> torch.Tensor:
    return tensors.as_tensor().movedim(0, dim).clone(memory_format=torch.contiguous_format)


def _cat(tensors: Steps, dim: int = 0, *, axis: int | None = None) -> torch.Tensor:
    if not isinstance(tensors, Rows):
        raise Unsupported(ONLY_LOOPED)
    joined = tensors.concatenated(dim if axis is None else axis)
    return joined.clone(memory_format=torch.contiguous_format)


def _vstack(tensors: Rows) -> torch.Tensor:
    rank = tensors.data.ndim - (tensors.axis is None)
    return _cat(tensors) if rank > 1 else _stack(tensors) if rank else _stack(tensors)[:, None]


def _hstack(tensors: Rows) -> torch.Tensor:
    rank = tensors.data.ndim - (tensors.axis is None)
    return _cat(tensors, min(rank - 1, 1)) if rank else _stack(tensors)


def _tensor(data: Steps, dtype: Any = None, device: Any = None) -> torch.Tensor:
    tensor = data.as_tensor()
    if dtype is None and getattr(data, "numbers", False) and tensor.is_floating_point():
        dtype = torch.get_default_dtype()
    return tensor.to(dtype=dtype, device=device, copy=True)


def _new_tensor(like: torch.Tensor, data: Steps, dtype: Any = None, device: Any = None) -> Any:
    return _tensor(data, dtype or like.dtype, device or like.device)


def _unbind(input: torch.Tensor, dim: int = 0) -> Steps | None:
    return Rows(input.movedim(dim, 0)) if is_dynamic(input.shape[dim]) else None


def _split(tensor: torch.Tensor, size: Any = None, dim: int = 0, **named: Any) -> Steps | None:
    size, length = next(iter(named.values()), size), tensor.shape[dim]
    if isinstance(size, Rows):
        return Rows(tensor, axis=dim % tensor.ndim, lengths=size.as_tensor())
    if not isinstance(size, int) or not is_dynamic(length):
        return None

    def piece(position: Any) -> torch.Tensor:
        if size == 1:
            return tensor.select(dim, position).unsqueeze(dim)
        return torch.ops.aten.slice(tensor, dim, position * size, (position + 1) * size)

    return Steps((length + size - 1) // size, piece)


def _chunk(input: torch.Tensor, chunks: Any, dim: int = 0) -> Steps | None:
    is_one_each = is_dynamic(chunks) and expr_of(chunks) == expr_of(input.shape[dim])
    return _split(input, 1, dim) if is_one_each else None


def padding_rows(origin: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `pad_sequence`, which takes its list apart before any mode sees it."""

    def pad_sequence(
        sequences: Any, batch_first: bool = False, padding_value: float = 0.0, **options: Any
    ) -> Any:
        if not isinstance(sequences, Rows) or sequences.axis or options:
            return origin(sequences, batch_first, padding_value, **options)
        return sequences.padded(padding_value).movedim(0, 0 if batch_first else 1).contiguous()

    return pad_sequence


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("add", "add_", "__radd__"), operator.add),
    **dict.fromkeys(("mul", "mul_", "__rmul__"), operator.mul),
    **dict.fromkeys(("sub", "sub_"), operator.sub),
    "__rsub__": lambda b, a: a - b,
    "neg": operator.neg,
}
_MAKERS: dict[Any, Callable[..., Steps | None]] = {
    **dict.fromkeys((torch.unbind, torch.Tensor.unbind), _unbind),
    **dict.fromkeys((torch.split, torch.Tensor.split), _split),
    **dict.fromkeys((torch.chunk, torch.Tensor.chunk), _chunk),
}
_TAKERS: dict[str, Callable[..., torch.Tensor]] = {
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    **dict.fromkeys(("tensor", "as_tensor"), _tensor),
    "stack": _stack,
    "vstack": _vstack,
    "hstack": _hstack,
    "new_tensor": _new_tensor,
}
