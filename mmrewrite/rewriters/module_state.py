"""Record a module tree in order to put it back, and copy one without its weights."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_ABSENT = object()


class Snapshot:
    """Which object each attribute, submodule, parameter, buffer and hook of a tree refers to."""

    def __init__(self, model: nn.Module):
        self._contents = [(item, item.copy()) for item in _containers(model)]

    def restore(self) -> None:
        for container, before in self._contents:
            if not _same(container, before):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(before)

    def changes(self) -> Changes:
        """Return what has been assigned or deleted since the snapshot was taken."""
        return Changes(
            (container, key, before.get(key, _ABSENT), container.get(key, _ABSENT))
            for container, before in self._contents
            if isinstance(container, dict)
            for key in {**before, **container}
            if before.get(key, _ABSENT) is not container.get(key, _ABSENT)
        )


class Changes(list[tuple[dict[Any, Any], Any, Any, Any]]):
    """Edits to a module tree, as (table, key, old, new), which leave later edits alone."""

    def revert(self) -> None:
        for table, key, old, _ in reversed(self):
            _store(table, key, old)

    def replay(self) -> None:
        for table, key, _, new in self:
            _store(table, key, new)


def _store(table: dict[Any, Any], key: Any, value: Any) -> None:
    if value is _ABSENT:
        table.pop(key, None)
    else:
        table[key] = value


def _containers(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        yield vars(module)
        for value in vars(module).values():
            if type(value).__module__ in ("builtins", "collections") and isinstance(
                value, (dict, list, set)
            ):
                yield value


def _same(now: Any, before: Any) -> bool:
    if len(now) != len(before):
        return False
    if isinstance(now, dict):
        return all(before.get(key, _ABSENT) is value for key, value in now.items())
    return all(a is b for a, b in zip(now, before, strict=True))


class _ShareTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def copy_sharing_tensors(model: nn.Module) -> nn.Module:
    """Deep-copy a module tree. Tensors are shared, and so is what can't be copied, like a lock."""
    shared: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
    with _ShareTensors():
        try:
            return copy.deepcopy(model, dict(shared))
        except Exception:
            modules = {id(module): module for module in model.modules()}
            for value in (v for module in modules.values() for v in vars(module).values()):
                try:
                    copy.deepcopy(value, {**shared, **modules})
                except Exception:
                    shared[id(value)] = value
            return copy.deepcopy(model, shared)
