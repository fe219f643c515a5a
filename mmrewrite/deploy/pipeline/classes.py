"""Make a deployed part's results from the application's own classes, without importing any."""

from __future__ import annotations

import collections
import enum
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from mmrewrite.errors import ExportError
from mmrewrite.runtime.structure import Layout

_STANDARD = (tuple, list, dict, collections.OrderedDict, collections.deque, SimpleNamespace)


def name_of_class(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def why_not_constructible(kind: type) -> str:
    """Return a clause that says why not, or "". A manifest is data, and may only name data."""
    if hasattr(kind, "__del__"):
        return ", which holds a resource"
    is_standard = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
    is_foreign = is_standard and kind not in _STANDARD and not issubclass(kind, tuple)
    return ", which a deployment can't make" if is_foreign else ""


class OwnClasses:
    """Constructs values from layouts. An object gets its attributes without its `__init__`."""

    def __init__(self) -> None:
        self._found: dict[str, Any] = {}

    def __call__(self, layout: Layout, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
        if layout["class"] not in self._found:
            self._found[layout["class"]] = _find(layout["class"])
        kind = self._found[layout["class"]]
        if kind is torch.device:
            return kind(layout["repr"])
        if issubclass(kind, enum.Enum):
            return kind[layout["repr"]]
        if reason := why_not_constructible(kind):
            raise ExportError(
                f"The manifest names the class {kind.__name__}{reason}. Export again."
            )
        if kind is collections.deque:
            return kind(items.values(), **attributes)
        made = _container(kind, items)
        for name, value in {**(items if "record" in layout else {}), **attributes}.items():
            object.__setattr__(made, name, value)
        return made


def _container(kind: Any, items: dict[Any, Any]) -> Any:
    """Return an instance, with these items if it is a built-in container underneath."""
    if issubclass(kind, tuple):
        is_native = kind is torch.Size or hasattr(kind, "n_fields")  # such as topk's result
        return kind(list(items.values())) if is_native else tuple.__new__(kind, items.values())
    for base in (collections.OrderedDict, dict):
        if issubclass(kind, base):
            made = base.__new__(kind)
            for key, value in items.items():
                base.__setitem__(made, key, value)
            return made
    if issubclass(kind, list):
        list.extend(made := list.__new__(kind), items.values())
        return made
    return kind() if kind is SimpleNamespace else object.__new__(kind)


def _find(name: str) -> type:
    """Find a class where it was. A local one, or a script's, is looked for among all classes."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    if isinstance(found, type):
        return found
    alike = [kind for kind in dict.fromkeys(_subclasses(object)) if kind.__qualname__ == qualified]
    if same := [kind for kind in alike if kind.__module__ == module]:
        return same[-1]
    alike = [kind for kind in alike if "__main__" in (module, kind.__module__)]
    if len(alike) != 1:
        raise ExportError(
            f"A deployed part gives a {qualified} from {module}, and no such class is defined now. "
            "Import its module before the call, or export again."
        )
    return alike[0]


def _subclasses(root: type) -> Iterator[type]:
    kind: type
    for kind in type.__subclasses__(root):
        yield kind
        yield from _subclasses(kind)
