"""NumPy in the middle of `forward`: a traced tensor's array computes with torch, and is traced."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from mmrewrite.internals.stand_ins import is_traced
from mmrewrite.internals.traced_arrays import TracedArray
from mmrewrite.rewriters.operator_capture import EXPORT
from mmrewrite.rules.operators.common import capture


@capture("torch.Tensor.numpy")
def array_of_traced_tensor(origin: Any, x: torch.Tensor, **_: Any) -> Any:
    return TracedArray(x) if is_traced(x) else NotImplemented


@capture("torch.from_numpy")
def tensor_of_traced_array(origin: Any, array: Any) -> Any:
    return array.tensor if isinstance(array, TracedArray) else NotImplemented


@capture(EXPORT)
def numpy_root_of_size(export: Any, record: Any, *args: Any, **kwargs: Any) -> Any:
    """`np.sqrt(x)` calls `x.sqrt()` on anything that it doesn't know."""

    def sqrt(size: Any) -> Any:
        record.fire()
        return torch.sym_float(size) ** 0.5

    with contextlib.ExitStack() as undo:
        for kind in (torch.SymInt, torch.SymFloat):
            if not hasattr(kind, "sqrt"):
                kind.sqrt = sqrt
                undo.callback(delattr, kind, "sqrt")
        return export(*args, **kwargs)
