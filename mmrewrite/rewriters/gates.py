"""A gate stands in for a callable in every thread, and asks a dispatcher what to run.

Gates are counted: the first context that needs one installs it, and the last one removes it.
"""

from __future__ import annotations

import functools
import threading
import types
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NoReturn

from mmrewrite.torch_compat.dynamo import forget_signature
from mmrewrite.torch_compat.torch_function import copy_function

Function = Callable[..., Any]
Undo = Callable[[], None]

_ABSENT = object()
_DISPATCH = "_mmrewrite_dispatch"
_lock = threading.RLock()
_installed: dict[str, _Gate] = {}
_trampolines: weakref.WeakKeyDictionary[Function, types.CodeType] = weakref.WeakKeyDictionary()


@dataclass(slots=True)
class _Gate:
    origin: Function
    remove: Undo
    before: Any  # what the owner held, or None if the function's code was swapped
    users: int = 0


def hold(key: str, install: Callable[[], tuple[Function, Undo, Any]], undo: ExitStack) -> Function:
    """Keep the gate `key` installed until `undo` unwinds. Returns the callable behind it."""
    with _lock:
        gate = _installed.get(key) or _installed.setdefault(key, _Gate(*install()))
        gate.users += 1
        undo.callback(_release, key)
        return gate.origin


def _release(key: str) -> None:
    with _lock:
        gate = _installed[key]
        gate.users -= 1
        if not gate.users:
            del _installed[key]
            gate.remove()


def behind(key: str) -> tuple[Function, Any] | None:
    """If the gate `key` is installed, return its origin and the attribute that it displaced."""
    gate = _installed.get(key)
    return (gate.origin, gate.before) if gate else None


def swap_code(
    function: Any, dispatcher: Callable[[Function], Function]
) -> tuple[Function, Undo, None]:
    """Give a Python function new code. It stays the same object, so every alias follows."""
    origin = copy_function(function)
    code, defaults = function.__code__, function.__kwdefaults__
    wrapped = vars(function).get("__wrapped__", _ABSENT)
    trampoline = _trampoline(function)
    function.__kwdefaults__ = {**(defaults or {}), _DISPATCH: dispatcher(origin)}
    function.__wrapped__ = origin  # keeps inspect.signature and inspect.getsource right
    function.__code__ = trampoline
    forget_signature(function)

    def restore() -> None:
        function.__code__ = code
        function.__kwdefaults__ = defaults
        _put_back(function, "__wrapped__", wrapped)
        forget_signature(function)

    return origin, restore, None


def _trampoline(function: Any) -> types.CodeType:
    """One code object per function for good, or Dynamo would recompile on every entry."""
    if function not in _trampolines:
        code = function.__code__
        _trampolines[function] = _template(len(code.co_freevars)).replace(
            co_name=code.co_name, co_qualname=code.co_qualname, co_freevars=code.co_freevars
        )
    return _trampolines[function]


@functools.cache
def _template(cells: int) -> types.CodeType:
    """Code that calls the dispatcher. It must have as many free variables as what it replaces."""
    names = "".join(f"cell{index:04}, " for index in range(cells))
    text = (
        f"def outer({names}):\n"
        f"    def trampoline(*_mmrewrite_args, {_DISPATCH}, **_mmrewrite_kwargs):\n"
        f"        if False: ({names})\n"
        f"        return {_DISPATCH}(*_mmrewrite_args, **_mmrewrite_kwargs)\n"
    )
    code = compile(text, __file__, "exec")
    for _ in ("outer", "trampoline"):
        code = next(item for item in code.co_consts if isinstance(item, types.CodeType))
    return code


def swap_attribute(
    owner: Any, name: str, value: Any, dispatcher: Callable[[Function], Function]
) -> tuple[Function, Undo, Any]:
    """Set `owner.name` to a gate of the same kind as `value`, which may be inherited."""
    own = getattr(owner, "__dict__", {}).get(name, _ABSENT)
    origin = function_of(value) if isinstance(owner, type) else value
    gate = dispatcher(origin)
    if not isinstance(origin, type):
        functools.update_wrapper(gate, origin)
    _assign(owner, name, _like(value, gate) if isinstance(owner, type) else gate)
    return origin, lambda: _put_back(owner, name, own), value


def function_of(descriptor: Any) -> Any:
    """Return the callable inside a class attribute: a property's getter, a classmethod's body."""
    if isinstance(descriptor, (staticmethod, classmethod)):
        return function_of(descriptor.__func__)
    if isinstance(descriptor, (property, types.DynamicClassAttribute)):
        return descriptor.fget
    if isinstance(descriptor, functools.partialmethod):
        return lambda self, *args, **kwargs: descriptor.__get__(self)(*args, **kwargs)
    if not callable(descriptor) and hasattr(descriptor, "__get__"):
        return lambda self: descriptor.__get__(self, type(self))
    return descriptor


def _like(descriptor: Any, function: Function) -> Any:
    if isinstance(descriptor, (staticmethod, classmethod)):
        return type(descriptor)(_like(descriptor.__func__, function))
    if isinstance(descriptor, (property, types.DynamicClassAttribute)):
        return descriptor.getter(function)
    if isinstance(descriptor, types.ClassMethodDescriptorType):
        return classmethod(function)
    if not hasattr(descriptor, "__get__") or isinstance(descriptor, type):
        return staticmethod(function)
    if callable(descriptor) or isinstance(descriptor, functools.partialmethod):
        return function
    return _Getter(descriptor, function)


class _Getter:
    """Reads through a gate, and leaves writing to the descriptor that it displaced.

    As a data descriptor it is read ahead of the instance, so a `cached_property` neither hides a
    rule nor keeps its result.
    """

    def __init__(self, descriptor: Any, read: Function):
        self.descriptor, self.read = descriptor, read

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self.descriptor.__get__(None, owner) if instance is None else self.read(instance)

    def __set__(self, instance: Any, value: Any) -> None:
        if isinstance(self.descriptor, functools.cached_property):
            vars(instance)[self.descriptor.attrname] = value
        else:
            self.descriptor.__set__(instance, value)

    def __delete__(self, instance: Any) -> None:
        if isinstance(self.descriptor, functools.cached_property):
            del vars(instance)[self.descriptor.attrname]
        else:
            self.descriptor.__delete__(instance)


def _assign(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type) or not hasattr(owner, "__dict__"):
        setattr(owner, name, value)
    else:  # past a __setattr__ that has opinions, such as nn.Module's
        vars(owner)[name] = value


def _put_back(owner: Any, name: str, own: Any) -> None:
    if own is not _ABSENT:
        _assign(owner, name, own)
    elif isinstance(owner, type):
        delattr(owner, name)
    else:
        vars(owner).pop(name, None)


def add_attribute(
    owner: type, name: str, lookup: Callable[[], Function | None]
) -> tuple[Function, Undo, None]:
    """Give a class a method that exists only where `lookup` returns a function for it."""

    def absent(*args: Any, **kwargs: Any) -> NoReturn:
        raise AttributeError(f"{owner.__name__!r} has no attribute {name!r}")

    class Added:
        def __get__(self, instance: object, kind: type | None = None) -> Any:
            return (lookup() or absent()).__get__(instance, kind)

    setattr(owner, name, Added())
    return absent, lambda: delattr(owner, name), None
