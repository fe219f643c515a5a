"""Indexing by a loop's counter or a list of dynamic length, which torch's own indexing refuses."""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite.capture.control_flow.runtime.sequences import Steps


def resolved(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """Return a view and an index that select what `tensor[index]` does.

    torch applies integers before any other index, so they can be taken out.
    """
    parts = [as_index(part) for part in (index if type(index) is tuple else (index,))]
    if not any(isinstance(part, torch.SymInt) for part in parts):
        return tensor, tuple(parts) if type(index) is tuple else parts[0]
    skipped = tensor.ndim - sum(map(_axes_taken, parts))
    dim, rest = 0, []
    for part in parts:
        if isinstance(part, torch.SymInt):
            tensor = tensor.select(dim, part)
        else:
            dim += skipped if part is Ellipsis else _axes_taken(part)
            rest.append(part)
    return tensor, tuple(rest) or ...


def as_index(part: Any) -> Any:
    """Inside a tuple, torch asks a list for its length before a mode sees the indexing."""
    if isinstance(part, slice):
        ends = (part.start, part.stop, part.step)
        return slice(*(end.item() if isinstance(end, torch.Tensor) else end for end in ends))
    return part.as_tensor() if isinstance(part, Steps) else part


def _axes_taken(part: Any) -> int:
    if isinstance(part, torch.Tensor) and part.dtype is torch.bool:
        return int(part.ndim)
    return 0 if part is None or part is Ellipsis or isinstance(part, bool) else 1
