"""Turn a dotted name into the thing that it names."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
import sys
from types import ModuleType
from typing import Any, NamedTuple

from mmrewrite.errors import RuleError, did_you_mean, summarize

_ABSENT = object()


class TargetMissing(RuleError):
    """The library is there, and has no such name."""


class LibraryAbsent(TargetMissing):
    """The target's library isn't installed, or isn't imported and may not be."""


class Attribute(NamedTuple):
    """`owner.name`. For a class, `value` is the descriptor itself, not what it yields."""

    owner: Any
    name: str
    value: Any


def label_of(target: object) -> str:
    if isinstance(target, str):
        return target
    name = getattr(target, "__qualname__", None)
    module = getattr(target, "__module__", None)
    return f"{module}.{name}" if module and name else name or repr(target)


def is_dotted_name(name: str) -> bool:
    return "." in name and all(part and not part.isspace() for part in name.split("."))


def find(name: str, *, may_import: bool = True) -> Attribute:
    """Look up `package.module.Class.attribute`, importing on the way only if `may_import`."""
    if not is_dotted_name(name):
        raise TargetMissing(f"{name!r} is not a dotted name such as 'torch.Tensor.topk'.")
    parts = name.split(".")
    depth = next((n for n in range(len(parts) - 1, 0, -1) if _imported(parts[:n])), 0)
    owner = sys.modules[".".join(parts[:depth])] if depth else _library(parts[0], may_import)
    for index in range(max(depth, 1), len(parts)):
        found = _step(owner, parts[: index + 1], may_import)
        owner = found.value
    return found


def _imported(parts: list[str]) -> bool:
    return sys.modules.get(".".join(parts)) is not None


def _library(name: str, may_import: bool) -> ModuleType:
    if not may_import:
        raise LibraryAbsent(f"{name} is not imported.")
    module = _import(name)
    if module is None:
        loaded = (known for known in list(sys.modules) if "." not in known)
        raise LibraryAbsent(f"{name} is not installed.{did_you_mean(name, loaded)}")
    return module


def _import(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return None
        raise LibraryAbsent(f"{name} failed to import ({summarize(error)}).") from error


def _step(owner: Any, parts: list[str], may_import: bool) -> Attribute:
    name = parts[-1]
    if isinstance(owner, type):
        value = _class_attribute(owner, name)
    elif isinstance(owner, ModuleType) and hasattr(owner, "__path__"):
        value = _package_attribute(owner, parts, may_import)
    else:
        value = getattr(owner, name, _ABSENT)
    if value is _ABSENT:
        prefix = ".".join(parts[:-1])
        hint = did_you_mean(name, dir(owner)).replace("'", f"'{prefix}.", 1)
        raise TargetMissing(f"{prefix} has no attribute {name!r}.{hint}")
    return Attribute(owner, name, value)


def _class_attribute(owner: type, name: str) -> Any:
    for base in owner.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return inspect.getattr_static(owner, name, _ABSENT)


def _is_submodule(package: ModuleType, name: str) -> bool:
    return name in _submodules(tuple(package.__path__))


@functools.cache
def _submodules(folders: tuple[str, ...]) -> set[str]:
    return {module.name for module in pkgutil.iter_modules(folders)}


def _package_attribute(package: ModuleType, parts: list[str], may_import: bool) -> Any:
    if parts[-1] in vars(package):
        return vars(package)[parts[-1]]
    if not may_import:  # a lazy package would import on getattr
        if type(package) is ModuleType and not _is_submodule(package, parts[-1]):
            return _ABSENT
        raise LibraryAbsent(f"{'.'.join(parts)} is not imported.")
    value = getattr(package, parts[-1], _ABSENT)
    return (_import(".".join(parts)) or _ABSENT) if value is _ABSENT else value
