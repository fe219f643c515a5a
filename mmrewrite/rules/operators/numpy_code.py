"""NumPy in the middle of `forward`: a traced tensor's array computes with torch, and is traced."""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite.internals.stand_ins import is_traced
from mmrewrite.internals.traced_arrays import TracedArray
from mmrewrite.rules.operators.common import capture


@capture("torch.Tensor.numpy")
def array_of_traced_tensor(origin: Any, x: torch.Tensor, **_: Any) -> Any:
    return TracedArray(x) if is_traced(x) else NotImplemented


@capture("torch.from_numpy torch.as_tensor torch.tensor torch.asarray")
def tensor_of_traced_array(origin: Any, *args: Any, **options: Any) -> Any:
    if not args or not isinstance(args[0], TracedArray):
        return NotImplemented
    tensor = args[0].tensor.clone() if origin.__name__ == "tensor" else args[0].tensor
    return tensor.to(options.get("device"), args[1] if len(args) > 1 else options.get("dtype"))
