"""Record a module tree in order to put it back, and copy one without its weights."""

from __future__ import annotations

import copy
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from mmrewrite.rewriters.variables import (
    ScriptAttributes,
    Variables,
    is_installed,
    variables_of,
    variables_of_class,
)
from mmrewrite.runtime.structure import children
from mmrewrite.torch_compat.script_graphs import is_scripted
from mmrewrite.torch_compat.tracing import is_uninitialized

T = TypeVar("T")
ABSENT = object()
WHOLE = ...  # as a key, all the items of a container
_MUTABLE = (dict, OrderedDict, defaultdict, list, deque, set)
_DEEPEST, _LARGEST = 4, 20_000  # what is deeper or larger is a vocabulary or a data set, not state


class Snapshot:
    """Which object each attribute, submodule, parameter, buffer and hook of a tree refers to.

    If the model is a function, that goes for the modules and tensors that it refers to as well.
    `everything` adds its other variables, and the class attributes and globals of the user's code.
    `containers` has each one's path, the container itself, and a copy of it.
    """

    def __init__(self, model: nn.Module, everything: bool = False):
        self.containers: list[tuple[str, Any, Any]] = [
            (path, item, item if isinstance(item, tuple) else item.copy())
            for path, item in _containers(model, everything)
        ]

    def tensors(self) -> dict[torch.Tensor, str]:
        """Name each tensor that the tree held, as a parameter, a buffer or anywhere else."""
        return self.instances(torch.Tensor)

    def instances(self, kind: type[T]) -> dict[T, str]:
        """Name each object of a class that the tree held."""
        return {
            value: join(path, key)
            for path, _, before in self.containers
            for key, value in _items(before)
            if isinstance(value, kind)
        }

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the NumPy arrays that the tree held, by path, bar those as large as a data set."""
        return {
            join(path, key): value
            for path, _, before in self.containers
            for key, value in _items(before)
            if type(value) is np.ndarray and value.size <= 50 * _LARGEST
        }

    def changed(self) -> list[tuple[str, Any]]:
        """Return the path and key of each item that has changed; for a list or a set, `WHOLE`."""
        return [
            (path, key)
            for path, now, before in self.containers
            if not holds_same(now, before)
            for key in (_changed(now, before) if isinstance(before, dict) else [WHOLE])
        ]

    def changed_names(self) -> list[str]:
        """Return the path of each attribute or container that has changed."""
        return [join(path, key) for path, key in self.changed()]

    def restore(self) -> None:
        """Put every container back as it was."""
        for _, container, before in self.containers:
            if holds_same(container, before):
                continue
            if isinstance(container, Variables):
                for key in _changed(container, before):
                    store(container, key, before.get(key, ABSENT))
            else:
                refill(container, before)

    def changes(self) -> Changes:
        """Return what has been assigned or deleted since the snapshot was taken."""
        return Changes(
            (container, key, before.get(key, ABSENT), container.get(key, ABSENT))
            for _, container, before in self.containers
            if isinstance(container, dict)
            for key in _changed(container, before)
        )


class Changes(list[tuple[dict[Any, Any], Any, Any, Any]]):
    """Edits to a module tree, as (table, key, old, new), which leave later edits alone."""

    def revert(self) -> None:
        """Undo the edits."""
        for table, key, old, _ in reversed(self):
            store(table, key, old)

    def replay(self) -> None:
        """Make the edits again."""
        for table, key, _, new in self:
            store(table, key, new)


def store(table: MutableMapping[Any, Any], key: Any, value: Any) -> None:
    """Assign an item, or delete it for `ABSENT`."""
    if value is ABSENT:
        table.pop(key, None)
    else:
        table[key] = value


def _containers(model: nn.Module, everything: bool) -> Iterator[tuple[str, Any]]:
    """Yield each table, list, tuple and set in the tree, also inside objects, with its path."""
    seen: dict[int, object] = {}
    trees = deque([("", model)])  # it grows by the modules that are held, but not as submodules

    def walk(path: str, value: Any, table: Any, depth: int) -> Iterator[tuple[str, Any]]:
        if table is None or id(value) in seen or len(table) > _LARGEST:
            return
        seen[id(value)] = value
        yield path, table
        for key, item in _items(table) if depth < _DEEPEST + 2 * everything else ():
            if isinstance(item, nn.Module):
                trees.append((join(path, key), item))
            elif not isinstance(item, (torch.Tensor, str, int, float, type(None))):
                yield from walk(join(path, key), item, _table_of(item), depth + 1)

    variables = [_variables(model, everything)]
    kinds = set[type]()
    while trees or variables:
        if not trees:
            table = variables.pop()
            yield from walk("", table, table, 0)
            continue
        prefix, tree = trees.popleft()
        for path, module in tree.named_modules(prefix=prefix) if id(tree) not in seen else ():
            if is_scripted(module):
                yield path, ScriptAttributes(module)
            if not is_uninitialized(module):  # its first call can't be undone
                yield from walk(path, module, vars(module), 0)
            if everything and type(module) not in kinds:
                kinds.add(type(module))
                variables.append(variables_of_class(type(module)))


def _variables(model: nn.Module, everything: bool) -> Variables | None:
    """What a function that stands for a model refers to. A list or a number may be a mere log."""
    if (function := vars(model).get("forward")) is None:
        return None
    found = variables_of(function)
    return found if everything else found.only([k for k, v in found.items() if _holds_tensors(v)])


def _holds_tensors(value: object, depth: int = 2) -> bool:
    if isinstance(value, (nn.Module, torch.Tensor)):
        return True
    table = _table_of(value) if depth else None
    inner = _items(table) if table and len(table) <= _LARGEST else ()
    return any(_holds_tensors(item, depth - 1) for _, item in inner)


def _table_of(value: object) -> Any:
    """Return a container itself, the attributes of a plain object, or else None."""
    if type(value) in _MUTABLE or isinstance(value, tuple):
        return value
    if (table := attributes(value)) is not None or hasattr(value, "__dict__"):
        return table
    slots = () if is_installed(type(value)) else children(value) or ()
    return Variables({name: (value, name) for name in slots if isinstance(name, str)}) or None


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
    return list(table.items() if isinstance(table, Mapping) else enumerate(table))


def join(path: str, key: object) -> str:
    """Return the dotted path of an item. A buffer's or a parameter's is that of an attribute."""
    return path if key in ("_buffers", "_parameters", WHOLE) else f"{path}.{key}".lstrip(".")


def _changed(now: Mapping[Any, Any], before: dict[Any, Any]) -> list[Any]:
    return [k for k in {**before, **now} if before.get(k, ABSENT) is not now.get(k, ABSENT)]


def holds_same(now: Any, before: Any) -> bool:
    """Whether two containers hold the very same objects."""
    if len(now) != len(before):
        return False
    if isinstance(before, dict):
        return all(before.get(key, ABSENT) is value for key, value in now.items())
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
