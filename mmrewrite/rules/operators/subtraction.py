"""`1.0 - mask`, as attention code writes it for a mask of integers."""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import aten, decomposition


def _is_float_minus_integers(call: OperatorCall) -> bool:
    is_integer = not (call.input.is_floating_point() or call.input.is_complex())
    return is_integer and isinstance(call.other, float)


@decomposition("rsub.Scalar", when=_is_float_minus_integers)
def float_minus_integers(call: OperatorCall, x: torch.Tensor, other: float, alpha: Any = 1) -> Any:
    """Cast first. Stock's type promotion finds no overload of `sub` that starts with a number."""
    return aten.rsub.Scalar(x.to(torch.get_default_dtype()), other, alpha)
