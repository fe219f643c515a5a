"""Tensors that are filled with random numbers in place, as a layer's `__init__` does."""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import decomposition


@decomposition("uniform", when=lambda call: call.arguments["generator"] is None)
def uniform_from_rand(call: OperatorCall, x: torch.Tensor, low: Any, high: Any, **_: Any) -> Any:
    return torch.rand_like(x) * (high - low) + low
