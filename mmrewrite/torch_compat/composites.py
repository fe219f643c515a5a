"""PyTorch's own decomposition of a composite operator."""

from __future__ import annotations

from typing import Any

import torch


def run_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run its C++ kernel. During an export, `op.decompose` may lead back to the calling rule."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
