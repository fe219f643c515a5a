"""Functions of `math` for a size or a tensor's value. Each gives a number that is still symbolic.

What torch has no formula for goes through a float64 tensor, and comes back by `.item()`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from mmrewrite.torch_compat.export_program import assume

Function = Callable[..., Any]

_ELEMENTWISE = "exp expm1 log1p sin cos tan asin acos atan sinh cosh tanh erf isnan isinf isfinite"


def _tensor(x: Any) -> torch.Tensor:
    if isinstance(x, torch.Tensor):
        return x.reshape(()).double()
    return torch.scalar_tensor(x, dtype=torch.float64)


def _float(x: Any) -> Any:
    return torch.sym_float(x.item() if isinstance(x, torch.Tensor) else x)


def _logarithm(x: Any, base: Any = None, exact: bool = False) -> Any:
    """With `exact`, a power of the base gives a whole number, which `ceil` and `int` depend on."""
    value = _tensor(x)
    result = value.log() if base is None else value.log() / _tensor(base).log()
    if exact or (type(base) in (int, float) and base == 2):
        whole = result.round()
        result = torch.where(_tensor(base) ** whole == value, whole, result)
    number = result.item()
    if isinstance(x, torch.SymInt) and (base is None or (type(base) in (int, float) and base > 1)):
        return torch.sym_max(number, 0.0)  # which it is; now torch knows that too
    return number


def _elementwise(function: Function) -> Function:
    return lambda x: function(_tensor(x)).item()


def guarded_value(number: Any) -> Any:
    """Fix a symbolic number at the example's value, under a guard. One from the data raises."""
    return getattr(number.node, f"guard_{number.node.pytype.__name__}")("", 0)


def bit_length(n: Any) -> Any:
    """`n.bit_length()` for a symbolic integer."""
    powers = torch.tensor([2**k for k in range(63)], device="cpu")
    count = (powers <= torch.scalar_tensor(n, dtype=torch.int64).abs()).sum().item()
    assume(count >= 0)
    return count


FUNCTIONS: dict[str, Function] = {
    **{name: _elementwise(getattr(torch, name)) for name in _ELEMENTWISE.split()},
    "log": _logarithm,
    "log2": lambda x: _logarithm(x, 2, exact=True),
    "log10": lambda x: _logarithm(x, 10, exact=True),
    "sqrt": lambda x: _float(x) ** 0.5,
    "isqrt": lambda n: math.floor(_float(n) ** 0.5),
    "pow": lambda x, y: _float(x) ** _float(y),
    "hypot": lambda *xs: sum(_float(x) * _float(x) for x in xs) ** 0.5,
    "fabs": lambda x: abs(_float(x)),
}
