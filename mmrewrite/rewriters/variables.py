"""Variables that no `__dict__` of a model holds: closures, globals, slots and class attributes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from mmrewrite.torch_compat.script_graphs import attribute_names, compiled

Home = tuple[Any, str]  # a dict and a key, or an object and an attribute

_DEEPEST = 4  # functions that call functions


class Variables(MutableMapping[str, Any]):
    """A table by name whose items live elsewhere. One that has no value is not in it."""

    def __init__(self, homes: Mapping[str, Home]):
        self._homes = homes

    def __getitem__(self, name: str) -> Any:
        owner, key = self._homes[name]
        try:
            return owner[key] if isinstance(owner, dict) else getattr(owner, key)
        except (AttributeError, ValueError):  # an empty slot or cell
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        owner, key = self._homes[name]
        if isinstance(owner, dict):
            owner[key] = value
        else:
            setattr(owner, key, value)

    def __delitem__(self, name: str) -> None:
        owner, key = self._homes[name]
        if isinstance(owner, dict):
            del owner[key]
        else:
            delattr(owner, key)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._homes if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def copy(self) -> dict[str, Any]:
        """Return the values that the variables have now."""
        return dict(self)

    def only(self, names: list[str]) -> Variables:
        """Return the table of some of the variables."""
        return Variables({name: self._homes[name] for name in names})


class ScriptAttributes(Variables):
    """What a scripted module keeps in C++.

    Each reading makes a new list or number, so the last one stands in for as long as it is equal.
    """

    def __init__(self, module: Any):
        super().__init__({name: (module, name) for name in attribute_names(module)})
        self._module, self._last = compiled(module), dict[str, Any]()

    def __getitem__(self, name: str) -> Any:
        value = self._module.getattr(self._homes[name][1])
        if name not in self._last or not _is_equal(value, self._last[name]):
            self._last[name] = value
        return self._last[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._module.setattr(name, value)
        self._last[name] = value


def _is_equal(a: Any, b: Any) -> bool:
    """Compare plain values, and tensors by identity."""
    if type(a) is not type(b) or isinstance(a, Tensor):
        return a is b
    if isinstance(a, dict):
        return _is_equal(list(a.items()), list(b.items()))
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(_is_equal, a, b))
    return repr(a) == repr(b)


def variables_of(function: object) -> Variables:
    """Return what a callable is bound to or refers to, and so do the user's functions in that."""
    homes: dict[str, Home] = {}
    pending, seen = [(function, 0)], set()
    for each, depth in pending:
        for name, home in _homes(each) if id(each) not in seen and depth <= _DEEPEST else ():
            value = Variables({name: home}).get(name)
            if isinstance(value, (FunctionType, MethodType, functools.partial)):
                pending += [(value, depth + 1)] if not is_installed(value) else []
            elif not isinstance(value, (type, ModuleType)):
                while name in homes and not _is_same(homes[name], home):
                    name += "_"
                homes[name] = home
        seen.add(id(each))
    return Variables(homes)


def variables_of_class(kind: type) -> Variables:
    """Return the data that the user's own class holds, and the globals that its methods use."""
    homes: dict[str, Home] = {}
    for owner in (base for base in kind.__mro__ if not is_installed(base)):
        for name, value in vars(owner).items():
            if isinstance(value, FunctionType) and name != "__init__":
                homes |= variables_of(value)._homes
            elif not (name.startswith("__") or hasattr(value, "__get__") or callable(value)):
                homes[f"{owner.__name__}.{name}"] = (owner, name)
    return Variables(homes)


def is_installed(value: object) -> bool:
    """Whether a class or function comes from Python, an installed package or mmrewrite."""
    name = str(getattr(getattr(value, "func", value), "__module__", ""))
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name.partition(".")[0] in ("mmrewrite", *sys.stdlib_module_names) or "-packages" in file


def _homes(function: object) -> Iterator[tuple[str, Home]]:
    if isinstance(function, functools.partial):
        given = {"function": function.func, **{f"arg{n}": x for n, x in enumerate(function.args)}}
        yield from _held({**given, **function.keywords})
    elif isinstance(function, MethodType):
        yield from _held({"self": function.__self__, "function": function.__func__})
    elif isinstance(function, FunctionType):
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=False):
            yield name, (cell, "cell_contents")
        for name in _names_in(code):
            if name in function.__globals__:
                yield name, (function.__globals__, name)
        names = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
        yield from _held({**defaults, **(function.__kwdefaults__ or {})})
    else:
        yield from _held({"self": function})


def _held(values: dict[str, Any]) -> Iterator[tuple[str, Home]]:
    return ((name, (values, name)) for name in values)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_same(one: Home, other: Home) -> bool:
    return one[0] is other[0] and one[1] == other[1]
