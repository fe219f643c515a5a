"""Let torch's fake-quantize operators be captured with dynamic sizes.

They have no kernel for shapes alone. With fixed sizes torch runs the real one on zeros instead.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch

_OPERATORS = (
    "aten::_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
    "aten::fake_quantize_per_channel_affine_cachemask",
)


def _shapes(x: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


def supply_shape_kernels() -> None:
    """Register the fake kernels for good, where torch has none."""
    for name in _OPERATORS:
        with contextlib.suppress(RuntimeError):  # it has one by now
            torch.library.register_fake(name, _shapes, allow_override=False)
