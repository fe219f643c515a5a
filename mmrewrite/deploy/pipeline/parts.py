"""Find the modules and methods of an application, and put other functions in their places."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MethodType, ModuleType, new_class
from typing import Any

from torch import nn

from mmrewrite.capture.locations import Line, line_of_function
from mmrewrite.errors import ConfigError, did_you_mean
from mmrewrite.rewriters.module_state import attributes

APP = "forward"  # the path of the application itself
_DEEPEST, _LARGEST = 4, 20_000  # what is deeper or larger is a vocabulary or a data set

# Stands in for a function. It gets that function, and the call's arguments and keywords.
Interceptor = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def call_unchanged(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class Site:
    """The part at `path` is the function `attribute` of `owner`, such as a module's `forward`."""

    path: str
    owner: Any
    attribute: str

    @property
    def line(self) -> Line | None:
        """Where the function is defined."""
        line = line_of_function(getattr(self.owner, self.attribute))
        return line and replace(line, module=self.path)


def modules_in(app: object) -> dict[str, nn.Module]:
    """Return each module that attributes and items of `app` lead to, by its shortest path."""
    found: dict[str, nn.Module] = {}
    seen, queue = {id(app)}, collections.deque([("", app, 0)])
    while queue:
        path, value, depth = queue.popleft()
        if isinstance(value, nn.Module):
            found[path or APP], depth = value, 0
        for key, item in _members(value, is_root=not path).items() if depth < _DEEPEST else ():
            if id(item) not in seen and "." not in key:
                seen.add(id(item))
                queue.append((f"{path}.{key}" if path else key, item, depth + 1))
    return found


def _members(value: Any, is_root: bool = False) -> dict[str, Any]:
    table: Mapping[Any, Any]
    if isinstance(value, nn.Module):
        own = {key: item for key, item in vars(value).items() if key != "_modules"}
        table = {**dict(value._modules.items()), **own}
    elif isinstance(value, (dict, list, tuple)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        table = dict(items) if len(value) <= _LARGEST else {}
        table = value._asdict() if hasattr(value, "_asdict") else table
    elif is_root and isinstance(value, (ModuleType, type)):
        table = vars(value)
    else:
        slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
        table = attributes(value) or {name: getattr(value, name, None) for name in slots}
    return {str(key): item for key, item in table.items() if isinstance(key, (str, int))}


def site_of(app: object, path: str) -> Site:
    """Follow an attribute path to a module or a method. A step may also be a key or an index."""
    if path == APP and not hasattr(app, APP) and callable(app) and not inspect.isroutine(app):
        return Site(path, app, "__call__")
    owner, value, steps = None, app, path.split(".")
    for number, step in enumerate(steps):
        owner, members = value, _members(value, is_root=not number)
        if step not in members and not hasattr(owner, step):
            names = [*members, *(name for name in dir(owner) if not name.startswith("__"))]
            near = [".".join([*steps[:number], name, *steps[number + 1 :]]) for name in names]
            hint = did_you_mean(path, [*near, *modules_in(app)]) or _choices(app)
            raise ConfigError(f"The {type(app).__name__} has no part {path!r}.{hint}")
        value = members[step] if step in members else getattr(owner, step)
    if isinstance(value, nn.Module):
        return Site(path, value, "forward")
    if not callable(value) or isinstance(value, type) or not hasattr(owner, steps[-1]):
        raise ConfigError(
            f"The part {path!r} is a {type(value).__name__}, not a module or a method."
            f"{_choices(app)}"
        )
    return Site(path, owner, steps[-1])


def sites_of(app: object, paths: Sequence[str]) -> list[Site]:
    """Return the site of each path. No two may be one function."""
    sites: dict[tuple[int, str], Site] = {}
    for site in (site_of(app, path) for path in dict.fromkeys(paths)):
        if (other := sites.setdefault((id(site.owner), site.attribute), site)) is not site:
            raise ConfigError(f"The parts {other.path} and {site.path} are one. Name only one.")
    return list(sites.values())


def _choices(app: object) -> str:
    paths = list(modules_in(app))[:8]
    return f" Its modules include {', '.join(paths)}." if paths else " It holds no module."


@dataclass(eq=False)
class _Swap:
    """One function's interceptors, of which the latest is called, and how to put it back."""

    interceptors: list[Interceptor]
    undo: Callable[[], None] = lambda: None


_swaps: dict[tuple[int, str], _Swap] = {}
_lock = threading.Lock()


@contextlib.contextmanager
def intercepting(site: Site, interceptor: Interceptor) -> Iterator[None]:
    """Send the calls of a site to `interceptor`, in all threads. Blocks may end in any order."""
    key = id(site.owner), site.attribute
    with _lock:
        if key in _swaps:
            _swaps[key].interceptors.append(interceptor)
        else:
            _swaps[key] = _install(site, interceptor)
    try:
        yield
    finally:
        with _lock:
            if len(_swaps[key].interceptors) == 1:
                _swaps.pop(key).undo()
            else:
                _swaps[key].interceptors.remove(interceptor)


def is_intercepted(site: Site) -> bool:
    return (id(site.owner), site.attribute) in _swaps


def _install(site: Site, interceptor: Interceptor) -> _Swap:
    owner, name = site.owner, site.attribute
    original, swap = getattr(owner, name), _Swap([interceptor])
    key = id(owner), name

    def stand_in(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self is owner and _swaps.get(key) is swap:
            return swap.interceptors[-1](original, args, kwargs)
        if self is owner and key in _swaps:  # the application kept this from an earlier block
            return getattr(owner, name)(*args, **kwargs)
        return unbound(self, *args, **kwargs)  # or made a copy of the owner

    # Libraries read a method's signature to see which arguments to pass, and even its `__func__`.
    is_method = isinstance(original, MethodType) and original.__self__ is owner
    unbound = original.__func__ if is_method else lambda _, /, *a, **k: original(*a, **k)
    method: Callable[..., Any] = (
        MethodType(functools.update_wrapper(stand_in, unbound), owner)
        if is_method
        else functools.update_wrapper(functools.partial(stand_in, owner), original)
    )
    table = getattr(owner, "__dict__", None)
    is_plain = not inspect.isdatadescriptor(inspect.getattr_static(type(owner), name, None))
    if type(table) is dict and is_plain and not name.startswith("__"):
        had, before, table[name] = name in table, table.get(name), method
        swap.undo = lambda: table.update({name: before}) if had else table.pop(name, None)
        return swap
    kind = type(owner)  # Python looks for this attribute in the class, so the owner gets its own
    own: Any = stand_in if is_method else staticmethod(method)
    try:
        members = {"__slots__": (), "__module__": kind.__module__, name: own}
        subclass = new_class(kind.__name__, (kind,), exec_body=lambda body: body.update(members))
        object.__setattr__(owner, "__class__", subclass)
    except TypeError as error:
        raise ConfigError(
            f"The part {site.path} can't be replaced, as a {kind.__name__} takes no other "
            f"{name}. Name a module that it calls instead."
        ) from error
    swap.undo = lambda: object.__setattr__(owner, "__class__", kind)
    return swap
