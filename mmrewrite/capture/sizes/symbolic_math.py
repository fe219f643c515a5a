"""Functions of `math` for a size or a tensor's value. Each gives a number that is still symbolic.

What torch has no formula for goes through a float64 tensor, and comes back by `.item()`.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.types import py_sym_types

from mmrewrite.torch_compat.export_program import assume
from mmrewrite.torch_compat.fake_kernels import is_traced

Function = Callable[..., Any]

INTEGERS = (int, torch.SymInt)
NUMBERS = (int, float, *py_sym_types, np.integer, np.floating)
_ELEMENTWISE = (
    "exp exp2 expm1 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf "
    "erfc lgamma copysign fmod isnan isinf isfinite"
)


def as_tensor(x: Any) -> torch.Tensor:
    """Return a number, or a tensor's one element, as a 0-d float64 tensor."""
    if isinstance(x, torch.Tensor):
        return x.reshape(()).double()
    return torch.scalar_tensor(x, dtype=torch.float64)


def as_number(x: Any) -> Any:
    """Return a tensor's or NumPy's scalar as a Python number, and a symbolic bool as 0 or 1."""
    x = x.item() if isinstance(x, (torch.Tensor, np.generic)) else x
    return torch.sym_ite(x, 1, 0) if isinstance(x, torch.SymBool) else x


def select(condition: Any, yes: Any, no: Any) -> Any:
    """`yes if condition else no` without a branch. It is a tensor if either of the two is one."""
    if not is_traced(condition) and not isinstance(condition, torch.SymBool):
        return yes if condition else no
    if torch.is_tensor(yes) or torch.is_tensor(no):
        dtype = torch.result_type(_sample(yes), _sample(no))
        yes, no = _in_dtype(yes, dtype), _in_dtype(no, dtype)
        return torch.where(_in_dtype(condition, torch.bool), yes, no)
    yes, no = as_number(yes), as_number(no)
    if isinstance(yes, INTEGERS) and isinstance(no, INTEGERS):
        return no + (yes - no) * as_number(condition)
    return torch.where(_in_dtype(condition, torch.bool), as_tensor(yes), as_tensor(no)).item()


def _sample(x: Any) -> Any:
    return x.node.pytype() if isinstance(x, py_sym_types) else x


def _in_dtype(x: Any, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype) if torch.is_tensor(x) else torch.scalar_tensor(x, dtype=dtype)


def _float(x: Any) -> Any:
    return torch.sym_float(as_number(x))


def _logarithm(x: Any, base: Any = None, exact: bool = False) -> Any:
    """With `exact`, a power of the base gives a whole number, which `ceil` and `int` depend on."""
    value = as_tensor(x)
    result = value.log() if base is None else value.log() / as_tensor(base).log()
    if exact or (type(base) in (int, float) and base == 2):
        whole = result.round()
        result = torch.where(as_tensor(base) ** whole == value, whole, result)
    number = result.item()
    if isinstance(x, torch.SymInt) and (base is None or (type(base) in (int, float) and base > 1)):
        return torch.sym_max(number, 0.0)  # which it is; now torch knows that too
    return number


def _elementwise(function: Function) -> Function:
    return lambda *xs: function(*map(as_tensor, xs)).item()


def guarded_value(number: Any) -> Any:
    """Fix a symbolic number at the example's value, under a guard. One from the data raises."""
    return getattr(number.node, f"guard_{number.node.pytype.__name__}")("", 0)


def bit_length(n: Any) -> Any:
    """`n.bit_length()` for a symbolic integer."""
    powers = torch.tensor([2**k for k in range(63)], device="cpu")
    count = (powers <= torch.scalar_tensor(n, dtype=torch.int64).abs()).sum().item()
    assume(count >= 0)
    return count


def rounded(x: Any, digits: int) -> Any:
    """`round(x, digits)` for a symbolic number. A tie goes to the even side."""
    unit = 10 ** abs(digits)
    if isinstance(x, torch.SymInt):
        return x if digits >= 0 else round(x / unit) * unit
    value = as_tensor(x)
    if digits < 0:
        return ((value / unit).round() * unit).item()
    scaled, high = value * unit, value.float().double()
    error = (high * unit - scaled) + (value - high) * unit  # what the product lost can break a tie
    is_false_tie = (scaled - scaled.floor() == 0.5) & (error != 0)
    return (torch.where(is_false_tie, scaled.floor() + (error > 0), scaled.round()) / unit).item()


def _gcd(*numbers: Any) -> Any:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    tensors = (_in_dtype(as_number(n), torch.int64) for n in numbers)
    divisor = functools.reduce(torch.gcd, tensors).abs().item()
    assume(divisor >= int(any(statically_known_true(as_number(n) != 0) for n in numbers)))
    return divisor


def _lcm(*numbers: Any) -> Any:
    return functools.reduce(lambda a, b: abs(a * b) // torch.sym_max(_gcd(a, b), 1), numbers, 1)


def _falling(n: Any, k: Any) -> Any:
    """n (n - 1) ... (n - k + 1). A symbolic `k` is fixed at the example's."""
    return math.prod(n - step for step in range(k))


def _is_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    a, b = _float(a), _float(b)
    gap, limit = abs(a - b), torch.sym_max(torch.sym_max(abs(a), abs(b)) * rel_tol, abs_tol)
    return (a == b) | ((gap <= limit) & (gap <= sys.float_info.max))


def _hypot(*xs: Any) -> Any:
    return sum(_float(x) * _float(x) for x in xs) ** 0.5


FUNCTIONS: dict[str, Function] = {
    **{name: _elementwise(getattr(torch, name)) for name in _ELEMENTWISE.split()},
    "log": _logarithm,
    "log2": lambda x: _logarithm(x, 2, exact=True),
    "log10": lambda x: _logarithm(x, 10, exact=True),
    "sqrt": lambda x: _float(x) ** 0.5,
    "isqrt": lambda n: math.floor(_float(n) ** 0.5),
    "pow": lambda x, y: _float(x) ** _float(y),
    "hypot": _hypot,
    "dist": lambda p, q: _hypot(*(a - b for a, b in zip(p, q, strict=True))),
    "fabs": lambda x: abs(_float(x)),
    "fsum": lambda xs: sum(map(_float, xs)),
    "degrees": lambda x: _float(x) * (180 / math.pi),
    "radians": lambda x: _float(x) * (math.pi / 180),
    "isclose": _is_close,
    "gcd": _gcd,
    "lcm": _lcm,
    "perm": lambda n, k=None: _falling(n, n if k is None else k),
    "comb": lambda n, k: _falling(n, k) // math.factorial(k),
}
