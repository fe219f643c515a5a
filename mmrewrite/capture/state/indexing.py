"""Index by state in ways that every backend follows, and see what is assigned through `.data`."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mmrewrite.capture.control_flow.subgraphs.size_facts import expr_of, follows_data


class StateMode(TorchFunctionMode):
    """Makes `tensor.data = value` a write in place, which a capture would otherwise miss.

    With `gathers`, an offset from the state and a slice such as `cache[-n:]` become a tensor of
    positions. ExecuTorch can't plan for the first, and AOTInductor takes the second to be full.
    Past the end of the tensor the file then raises, where a slice would come out short.
    """

    def __init__(self, gathers: bool):
        super().__init__()
        self._gathers = gathers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__set__" and func.__self__ is torch.Tensor.data:
            return overwrite(*args)
        is_indexing = self._gathers and name in ("__getitem__", "__setitem__")
        if not is_indexing or not (found := _gathered(args[0], args[1])):
            return func(*args, **(kwargs or {}))
        tensor, (index, dim, positions), whole = args[0], found, slice(None)
        if name == "__getitem__":
            return tensor.index_select(dim, positions)[index]
        part = tensor.index_select(dim, positions)
        part[index] = args[2]
        tensor[(*[whole] * dim, positions)] = part
        return None


def overwrite(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Do `tensor.data = value` by a write in place, or raise `TypeError` if that can't do it."""
    if tensor.dtype != value.dtype or tensor.shape != value.shape:
        raise TypeError("assigning to .data can't change a shape or dtype; assign the attribute")
    tensor.copy_(value)


def _gathered(tensor: torch.Tensor, index: Any) -> tuple[Any, int, torch.Tensor] | None:
    """Return an axis and the positions to take along it, with the index that is left to apply."""
    items = list(index) if isinstance(index, tuple) else [index]
    if any(isinstance(item, (torch.Tensor, list, bool)) for item in items):
        return None
    dim, skipped = 0, tensor.dim() - sum(item is not None and item is not ... for item in items)
    for number, item in enumerate(items):
        if item is None or item is ...:
            dim += skipped if item is ... else 0
        elif (span := _span(item, tensor.shape[dim])) is None:
            dim += 1
        else:
            items[number] = slice(None) if isinstance(item, slice) else 0
            return tuple(items), dim, torch.arange(span[1], device=tensor.device) + span[0]
    return None


def _span(item: Any, size: Any) -> tuple[Any, Any] | None:
    """The first position and the count, if that follows from sizes alone."""
    if not isinstance(item, slice):
        return (item, 1) if _is_offset(item) else None
    start, stop = item.start, item.stop
    if item.step is not None:
        return None
    if stop is None and isinstance(start, int) and start < 0 and isinstance(size, torch.SymInt):
        count = torch.sym_min(size, -start)
        return size - count, count
    if _is_offset(start) and _is_offset(stop):
        count = stop - start
        if not _is_offset(count):
            return start, count
    return None


def _is_offset(number: object) -> bool:
    return isinstance(number, torch.SymInt) and follows_data(expr_of(number))
