"""Record a module tree in order to put it back, and copy one without its weights."""

from __future__ import annotations

import copy
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_ABSENT = object()
_MUTABLE = (dict, OrderedDict, defaultdict, list, deque, set)
_DEEPEST, _LARGEST = 4, 20_000  # what is deeper or larger is a vocabulary or a data set, not state


class Snapshot:
    """Which object each attribute, submodule, parameter, buffer and hook of a tree refers to."""

    def __init__(self, model: nn.Module):
        found = list(_containers(model))
        self._paths = [path for path, _ in found]
        self._contents = [(item, item.copy()) for _, item in found]

    def tensors(self) -> dict[torch.Tensor, str]:
        """Name each tensor that the tree held, as a parameter, a buffer or anywhere else."""
        return {
            value: _join(path, key)
            for path, (_, before) in zip(self._paths, self._contents, strict=True)
            for key, value in _items(before)
            if isinstance(value, torch.Tensor)
        }

    def changed_names(self) -> list[str]:
        """Return the path of each attribute or container that has changed."""
        names = []
        for path, (now, before) in zip(self._paths, self._contents, strict=True):
            if not holds_same(now, before):
                names += (
                    [_join(path, k) for k in _changed(now, before)]
                    if isinstance(now, dict)
                    else [path]
                )
        return names

    def restore(self) -> None:
        """Put every container back as it was."""
        for container, before in self._contents:
            if not holds_same(container, before):
                refill(container, before)

    def changes(self) -> Changes:
        """Return what has been assigned or deleted since the snapshot was taken."""
        return Changes(
            (container, key, before.get(key, _ABSENT), container.get(key, _ABSENT))
            for container, before in self._contents
            if isinstance(container, dict)
            for key in _changed(container, before)
        )


class Changes(list[tuple[dict[Any, Any], Any, Any, Any]]):
    """Edits to a module tree, as (table, key, old, new), which leave later edits alone."""

    def revert(self) -> None:
        """Undo the edits."""
        for table, key, old, _ in reversed(self):
            _store(table, key, old)

    def replay(self) -> None:
        """Make the edits again."""
        for table, key, _, new in self:
            _store(table, key, new)


def _store(table: dict[Any, Any], key: Any, value: Any) -> None:
    if value is _ABSENT:
        table.pop(key, None)
    else:
        table[key] = value


def _containers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield each table, list and set in the tree, also inside plain objects, with its path."""
    seen: set[int] = set()

    def walk(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        table = value if type(value) in _MUTABLE or type(value) is tuple else attributes(value)
        if table is None or id(table) in seen or len(table) > _LARGEST:
            return
        seen.add(id(table))
        if type(table) is not tuple:
            yield path, table
        for key, item in _items(table) if depth < _DEEPEST else ():
            if not isinstance(item, (nn.Module, torch.Tensor, str, int, float)):
                yield from walk(_join(path, key), item, depth + 1)

    for path, module in model.named_modules():
        yield from walk(path, vars(module), 0)


def attributes(value: object) -> dict[str, Any] | None:
    """Return the attributes of an object that may hold a model's state, which a logger doesn't."""
    library = str(type(value).__module__).partition(".")[0]
    is_foreign = library in sys.stdlib_module_names or library in ("torch", "mmrewrite")
    if is_foreign and not isinstance(value, (SimpleNamespace, nn.Module)):
        return None
    table = getattr(value, "__dict__", None)
    is_data = not isinstance(value, (type, ModuleType, torch.Tensor))
    return table if is_data and type(table) is dict else None


def refill(container: Any, content: Any) -> None:
    """Replace the items of a dict, list, deque or set with those of `content`."""
    content = copy.copy(content)
    container.clear()
    if isinstance(container, dict):
        for key, value in content.items():  # some subclasses refuse `update`
            container[key] = value
    else:
        (getattr(container, "extend", None) or container.update)(content)


def _items(table: Any) -> Iterable[tuple[Any, Any]]:
    return list(table.items() if isinstance(table, dict) else enumerate(table))


def _join(path: str, key: object) -> str:
    return path if key in ("_buffers", "_parameters") else f"{path}.{key}".lstrip(".")


def _changed(now: dict[Any, Any], before: dict[Any, Any]) -> list[Any]:
    return [k for k in {**before, **now} if before.get(k, _ABSENT) is not now.get(k, _ABSENT)]


def holds_same(now: Any, before: Any) -> bool:
    """Whether two containers hold the very same objects."""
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
