"""Truth values: a bool, a symbolic bool, or a boolean tensor with no axes."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import torch

from mmrewrite.capture.control_flow.runtime.sequences import Steps
from mmrewrite.capture.control_flow.runtime.session import DATA, SESSION, SIZES, session
from mmrewrite.capture.control_flow.subgraphs import size_facts
from mmrewrite.capture.control_flow.subgraphs.regions import known_value

Truth = Any
_FLAG = "_mmrewrite_flag"


def truth(value: Any) -> Truth:
    """Like `bool`, but a condition that the capture can't decide stays symbolic."""
    current = SESSION.get()
    if current is None or isinstance(value, bool):
        return bool(value)
    if isinstance(value, Steps):
        value = value.count_of()
    elif not isinstance(value, (torch.Tensor, *size_facts.SYMBOLIC)):
        method = own_method(value, "__bool__" if hasattr(type(value), "__bool__") else "__len__")
        value = method(value) if method else value
    if isinstance(value, torch.Tensor) and DATA in current.kinds:
        return _truth_of_tensor(value)
    if not isinstance(value, size_facts.SYMBOLIC):
        return bool(value)
    value = value if isinstance(value, torch.SymBool) else value != 0
    known = size_facts.settled(current.recording.env, size_facts.expr_of(value))
    if known is not None:
        return known
    return value if kind_of(value) in current.kinds else bool(value)


def own_method(value: Any, name: str) -> FunctionType | None:
    """Return a special method that is written in Python, and so may give a symbolic value."""
    method = getattr(type(value), name, None)
    return method if isinstance(method, FunctionType) else None


def _truth_of_tensor(tensor: torch.Tensor) -> Truth:
    if isinstance(tensor.numel(), int) and tensor.numel() != 1:
        return bool(tensor)
    if (constant := known_value(tensor)) is not None:
        return bool(constant)
    tensor = tensor.reshape(()) if tensor.ndim else tensor
    return tensor if tensor.dtype is torch.bool else tensor != 0


def kind_of(value: Any) -> str:
    """Return `DATA` if a symbolic value depends on data, or `SIZES` if on sizes alone."""
    is_tensor = isinstance(value, torch.Tensor)
    return DATA if is_tensor or size_facts.follows_data(size_facts.expr_of(value)) else SIZES


def as_flag(condition: Truth) -> Truth:
    """Mark a tensor as standing for a Python bool, which counts as an integer in arithmetic."""
    if isinstance(condition, torch.Tensor):
        condition = condition.clone()
        setattr(condition, _FLAG, True)
    return condition


def is_flag(value: Any) -> bool:
    """Whether `as_flag` made this value."""
    return isinstance(value, torch.Tensor) and hasattr(value, _FLAG)


def not_(value: Any) -> Truth:
    """`not value`, which may be symbolic."""
    condition = truth(value)
    return as_flag(~condition) if isinstance(condition, torch.Tensor) else torch.sym_not(condition)


def as_tensor(value: Any, dtype: torch.dtype) -> torch.Tensor:
    """Return a number or a tensor as a tensor of `dtype`."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.dtype is not dtype else value
    return torch.scalar_tensor(value, dtype=dtype)


def expect(value: Any, wanted: bool) -> bool:
    """Return a test's outcome, or `wanted` if it depends on data. The other outcome raises."""
    condition = truth(value)
    if isinstance(condition, bool) or kind_of(condition) == SIZES:
        return bool(condition)
    if isinstance(condition, torch.SymBool):
        env, expr = session().recording.env, size_facts.expr_of(condition)
        for part in size_facts.consequences(env, expr if wanted else ~expr):
            env.guard_or_defer_runtime_assert(part, "or else the model raises")
    session().note(DATA, "The test is dropped: the file goes on where the model would raise.")
    return wanted
