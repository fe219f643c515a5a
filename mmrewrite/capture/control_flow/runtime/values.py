"""Take Python values apart, compare them, and describe them in a refusal."""

from __future__ import annotations

import copy
import enum
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mmrewrite.capture.control_flow.runtime.sequences import Steps, kind_of_number
from mmrewrite.rewriters.module_state import attributes

DEEPEST = 8  # levels of containers and objects that are taken apart
_COMPARABLE = (int, float, str, bytes, range, torch.device, np.generic)


class _Unset:
    def __repr__(self) -> str:
        return "no value"


UNSET = _Unset()


def parts_of(value: Any) -> dict[Any, Any] | None:
    """Return the items or attributes of a container or plain object, or else None."""
    if isinstance(value, (Steps, torch.nn.Module, enum.Enum)):
        return None
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    return dict(value.items()) if isinstance(value, dict) else attributes(value)


def rebuilt(sample: Any, parts: Mapping[Any, Any]) -> Any:
    """Return a container or object like `sample`, with `parts` in place of its own."""
    if isinstance(sample, (tuple, list)):
        items = [parts.get(position, item) for position, item in enumerate(sample)]
        return getattr(type(sample), "_make", type(sample))(items)
    result = copy.copy(sample)
    table = result if isinstance(sample, dict) else vars(result)
    for key, part in parts.items():
        table[key] = part
    return result


def have_same_parts(a: Any, b: Any) -> bool:
    """Whether two containers or objects have one type and the same keys; dicts, in one order."""
    ours, theirs = parts_of(a), parts_of(b)
    is_alike = type(a) is type(b) or {type(a), type(b)} == {tuple, torch.Size}
    if not is_alike or ours is None or theirs is None:
        return False
    return [*ours] == [*theirs] if isinstance(a, dict) else ours.keys() == theirs.keys()


def are_equal(a: Any, b: Any) -> bool:
    """Whether two values are one object, or equal constants."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, np.ndarray):
        return a.dtype == b.dtype and np.array_equal(a, b)
    return isinstance(a, (*_COMPARABLE, set, frozenset)) and bool(a == b)


def describe(value: Any) -> str:
    """Return what a value is, in words such as "a float32 tensor of rank 2"."""
    if isinstance(value, torch.Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of rank {value.ndim}"
    if value is None or isinstance(value, (str, int, float)):
        return repr(value)
    if isinstance(value, Steps):
        return "a list of dynamic length"
    if isinstance(value, (tuple, list, set)):
        return f"a {type(value).__name__} of {len(value)} item{'s' * (len(value) != 1)}"
    keys = f" with keys {', '.join(map(str, value))}" if isinstance(value, dict) else ""
    name = (kind_of_number(value) or type(value)).__name__
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}{keys}"
