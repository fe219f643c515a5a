"""The tables and counters that modules and tensors keep for themselves."""

from __future__ import annotations

import torch
from torch import nn


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """The table of children itself. Unlike `named_children`, it lists a tied child twice."""
    return module._modules  # type: ignore[no-any-return]


def version_of(tensor: torch.Tensor) -> int:
    """A number that grows whenever the tensor is written to in place."""
    return 0 if tensor.is_inference() else int(tensor._version)
