"""NumPy in the middle of `forward`: a traced tensor's array computes with torch, and is traced."""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite.capture.sizes.traced_arrays import TracedArray
from mmrewrite.rules.operators.common import capture
from mmrewrite.torch_compat.fake_kernels import is_traced


@capture("torch.Tensor.numpy")
def array_of_traced_tensor(origin: Any, x: torch.Tensor, **_: Any) -> Any:
    return TracedArray(x) if is_traced(x) else NotImplemented


@capture("torch.from_numpy")
def tensor_of_traced_array(origin: Any, array: Any) -> Any:
    return array.tensor if isinstance(array, TracedArray) else NotImplemented
