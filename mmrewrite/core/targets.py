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


@functools.lru_cache(maxsize=8192)
def _paths(name: str) -> tuple[str, ...]:
    """Return ("a", "a.b", "a.b.c") for "a.b.c"."""
    parts = name.split(".")
    if len(parts) < 2 or not all(part.strip() for part in parts):
        raise TargetMissing(f"{name!r} is not a dotted name such as 'torch.Tensor.topk'.")
    return tuple(".".join(parts[:length]) for length in range(1, len(parts) + 1))


def find(name: str, *, may_import: bool = True) -> Attribute:
    """Look up `package.module.Class.attribute`, importing on the way only if `may_import`."""
    paths = _paths(name)
    depth = len(paths) - 1
    while depth and sys.modules.get(paths[depth - 1]) is None:
        depth -= 1
    owner = sys.modules[paths[depth - 1]] if depth else _library(paths[0], may_import)
    for path in paths[depth or 1 :]:
        found = _step(owner, path, may_import)
        owner = found.value
    return found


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


def _step(owner: Any, path: str, may_import: bool) -> Attribute:
    prefix, _, name = path.rpartition(".")
    if isinstance(owner, type):
        value = _class_attribute(owner, name)
    elif isinstance(owner, ModuleType) and "__path__" in vars(owner):
        value = _package_attribute(owner, name, may_import)
    else:
        value = getattr(owner, name, _ABSENT)
    if value is _ABSENT:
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


def _package_attribute(package: ModuleType, name: str, may_import: bool) -> Any:
    if name in vars(package):
        return vars(package)[name]
    if not may_import:  # a lazy package would import on getattr
        if type(package) is ModuleType and not _is_submodule(package, name):
            return _ABSENT
        raise LibraryAbsent(f"{package.__name__}.{name} is not imported.")
    value = getattr(package, name, _ABSENT)
    return (_import(f"{package.__name__}.{name}") or _ABSENT) if value is _ABSENT else value
