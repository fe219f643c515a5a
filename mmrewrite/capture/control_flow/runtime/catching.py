"""Operations that fail on some data, with the failure as a condition that a file can branch on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from mmrewrite.capture.control_flow.runtime.builtins import pick
from mmrewrite.capture.control_flow.runtime.session import SESSION
from mmrewrite.capture.control_flow.subgraphs.size_facts import expr_of, follows_data

# Each raises LinAlgError where the function with "_ex" in its name returns a status.
WITH_STATUS = {"cholesky": "cholesky_ex", "inv": "inv_ex", "inverse": "inv_ex", "solve": "solve_ex"}
_SEQUENCES = (list, tuple, nn.ModuleList, nn.Sequential)


class Catcher:
    """Stands for `except kinds` around one expression. Afterwards, `failed` may be a tensor.

    The number `line` is added to `converted` if it is.
    """

    def __init__(self, converted: set[int], line: int, kinds: Any):
        self.converted, self.line, self.kinds = converted, line, kinds
        self.failed: Any = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, *_: object) -> bool:
        is_caught = kind is not None and issubclass(kind, self.kinds)
        self.failed = is_caught or self.failed
        return is_caught

    def item(self, items: Any, index: Any) -> Any:
        """`items[index]`, which is any of the items if the index is out of range."""
        if SESSION.get() is None or not isinstance(items, _SEQUENCES):
            return items[index]
        index = index.item() if isinstance(index, torch.Tensor) else index
        is_data = isinstance(index, torch.SymInt) and follows_data(expr_of(index))
        if is_data and issubclass(IndexError, self.kinds):
            position = torch.scalar_tensor(index, dtype=torch.int64)
            self._fails_if((position < -len(items)) | (position >= len(items)))
        return pick(items, index) if is_data else items[index]

    def call(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`function(*args, **kwargs)`, which is not finite where `torch.linalg` would raise."""
        is_torchs = function in (getattr(torch.linalg, name, None), torch.inverse)
        if not is_torchs or not issubclass(torch.linalg.LinAlgError, self.kinds):
            return function(*args, **kwargs)
        result, status = getattr(torch.linalg, WITH_STATUS[name])(*args, **kwargs)
        self._fails_if((status != 0).sum() > 0)
        return result

    def _fails_if(self, condition: torch.Tensor) -> None:
        self.failed = condition if self.failed is False else self.failed | condition
        self.converted.add(self.line)
