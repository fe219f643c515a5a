"""The tables that a module keeps for itself."""

from __future__ import annotations

from torch import nn


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """The table of children itself. Unlike `named_children`, it lists a tied child twice."""
    return module._modules  # type: ignore[no-any-return]
