"""Python's operators on symbolic numbers, where torch's assume too much or give another result."""

from __future__ import annotations

import operator
from typing import Any

import torch

from mmrewrite.capture.locations import is_asked_by_model
from mmrewrite.capture.sizes.symbolic_math import NUMBERS, as_number, as_tensor, rounded
from mmrewrite.rules.operators.common import capture, known


def _methods(kinds: str, names: str) -> str:
    return " ".join(f"torch.{kind}.__{n}__" for kind in kinds.split() for n in names.split())


@capture(_methods("SymInt SymFloat", "round"))
def round_to_digits(origin: Any, number: Any, ndigits: Any = None) -> Any:
    """torch ignores the digits for an integer, and has no translation for a float."""
    return NotImplemented if ndigits is None else rounded(number, operator.index(ndigits))


@capture("torch.SymFloat.__pow__")
def power_of_any_sign(origin: Any, base: Any, exponent: Any) -> Any:
    """torch takes it for granted that the base is not negative, even in `x ** 2`."""
    is_plain = isinstance(exponent, (int, float)) and float(exponent).is_integer()
    if not (is_plain or isinstance(exponent, torch.SymInt)) or known(base >= 0):
        return NotImplemented
    if is_plain and exponent > 0:
        return base * abs(base) ** (exponent - 1) if exponent % 2 else abs(base) ** exponent
    return (as_tensor(base) ** as_tensor(exponent)).item()


@capture(_methods("SymInt SymFloat", "floordiv"))
def floor_division_by_fraction(origin: Any, a: Any, b: Any) -> Any:
    """a // b = (a - a % b) / b. torch's floor(a / b) is one too many for 1 // 0.1."""
    if not isinstance(b, float) or b.is_integer():
        return NotImplemented
    return torch.sym_float(round((a - torch.sym_float(a) % b) / b))


@capture(_methods("SymInt SymFloat SymBool", "add radd sub rsub mul rmul"))
def count_with_flags(origin: Any, a: Any, b: Any) -> Any:
    """`n // 4 + (n % 4 > 0)`. torch keeps the example's answer to the comparison."""
    has_flag = type(a) is torch.SymBool or type(b) is torch.SymBool
    if not has_flag or not isinstance(b, NUMBERS) or not is_asked_by_model():
        return NotImplemented
    return origin(as_number(a), as_number(b))
