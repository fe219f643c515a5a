"""Follow which tensors are computed from the values of some others."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from mmrewrite.capture.structure import tensors_in
from mmrewrite.graph.tracing.callers import current_location
from mmrewrite.torch_compat.tracing import base_of, unobserved

# These take only the size or the type of their first, or of their other, argument.
_LIKE_FIRST = ("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like")
_LIKE_OTHER = ("type_as", "to", "view_as", "reshape_as", "expand_as")


class Origin(NamedTuple):
    """What a tensor is computed from, and the first line to use it once `Dependence.is_inside`."""

    name: str
    location: str | None = None


class Dependence(TorchFunctionMode):
    def __init__(self) -> None:
        self.is_inside = False
        self.exits = 0  # how often a dependent tensor's data has left torch, and so our sight
        self._origins = WeakIdKeyDictionary()

    def add(self, tensor: torch.Tensor, name: str) -> None:
        self._origins[tensor] = Origin(name)

    def origin_of(self, tensor: torch.Tensor) -> Origin | None:
        with unobserved():
            found: Origin | None = self._origins.get(tensor) or self._origins.get(base_of(tensor))
        return found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        read = (args[name in _LIKE_FIRST or name.startswith("new") :], kwargs)
        origins = map(self.origin_of, tensors_in(args[:1] if name in _LIKE_OTHER else read))
        origin = next(filter(None, origins), None)
        if origin is None:
            return result
        self.exits += name in ("numpy", "__array__", "__dlpack__", "tolist")
        changed = tensors_in(result)
        if name == "__setitem__" or (name.endswith("_") and changed and changed[0] is args[0]):
            with unobserved():
                changed += [args[0], base_of(args[0])]
        if changed and self.is_inside and origin.location is None:
            origin = Origin(origin.name, current_location())
        for tensor in changed:
            self._origins[tensor] = origin
        return result
