"""Compute one of torch's size formulas with Python's operators, so that a capture records it."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any

from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis


class _InPython(PythonReferenceAnalysis):
    """For these two, as in `int(8 * h / w)`, torch's own gives a sympy expression."""

    int_truediv = staticmethod(operator.truediv)

    @staticmethod
    def trunc_to_int(x: Any, dtype: Any) -> Any:
        return math.trunc(x)


def compute(formula: Any, values: Mapping[Any, Any]) -> Any:
    """Return the number that a sympy expression gives, with `values` for its symbols."""
    return sympy_interp(_InPython, dict(values), formula)
