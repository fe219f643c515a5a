"""Where a value that enters a graph from outside came from."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

MAX_DEPTH = 4  # how far `search` looks into an object
MAX_ITEMS = 1000  # and into how many items of a container


@dataclass(frozen=True)
class Source:
    """Where a value in a graph came from. `str(source)` is a Python expression for it."""


@dataclass(frozen=True)
class LocalSource(Source):
    """An argument, `self`, or a variable of an enclosing function."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class GlobalSource(Source):
    """The global variable `name` of the Python module `module`."""

    name: str
    module: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class ConstantSource(Source):
    """A tensor that has no name, such as one made from NumPy, by the line that first used it."""

    location: str

    def __str__(self) -> str:
        return f"<tensor at {self.location}>"


@dataclass(frozen=True)
class AttrSource(Source):
    """The attribute `base.name`."""

    base: Source
    name: str

    def __str__(self) -> str:
        return f"{self.base}.{self.name}"


@dataclass(frozen=True)
class GetItemSource(Source):
    """The item `base[key]`."""

    base: Source
    key: Any

    def __str__(self) -> str:
        return f"{self.base}[{self.key!r}]"


SELF = LocalSource("self")


def root_of(source: Source) -> Source:
    while isinstance(source, (AttrSource, GetItemSource)):
        source = source.base
    return source


def is_from_local_source(source: Source) -> bool:
    """Say whether the chain of attributes and items starts at a `LocalSource`."""
    return isinstance(root_of(source), LocalSource)


def rebased(source: Source, root: Source) -> Source:
    """Return the same chain, starting at `root`."""
    if isinstance(source, (AttrSource, GetItemSource)):
        return dataclasses.replace(source, base=rebased(source.base, root))
    return root


def follow(value: Any, source: Source) -> Any:
    """Walk the chain, with `value` for its root."""
    if isinstance(source, AttrSource):
        return getattr(follow(value, source.base), source.name)
    return follow(value, source.base)[source.key] if isinstance(source, GetItemSource) else value


def source_of_path(path: str) -> Source:
    """Turn `layer1.0.weight` into `self.layer1[0].weight`."""
    source: Source = SELF
    for name in filter(None, path.split(".")):
        source = GetItemSource(source, int(name)) if name.isdigit() else AttrSource(source, name)
    return source


def find_source(frames: Iterator[types.FrameType], wanted: Callable[[Any], bool]) -> Source | None:
    """Look for a value among the globals, closures and `self` that the running code names."""
    for frame in frames:
        code, scope = frame.f_code, frame.f_globals
        roots: list[tuple[Source, Any]] = [
            (GlobalSource(name, scope.get("__name__")), scope[name])
            for name in code.co_names
            if name in scope
        ]
        roots += [
            (LocalSource(name), value)
            for name, value in frame.f_locals.items()
            if name == "self" or name in code.co_freevars
        ]
        for root, start in roots:
            for source, value in search(root, start, code.co_names):
                if wanted(value):
                    return source
    return None


def search(
    source: Source, value: Any, names: tuple[str, ...], depth: int = MAX_DEPTH
) -> Iterator[tuple[Source, Any]]:
    """Yield `value`, and what is inside it by index, by key, or by an attribute among `names`."""
    yield source, value
    if not depth:
        return
    if isinstance(value, (dict, list, tuple)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for _, (key, item) in zip(range(MAX_ITEMS), items, strict=False):
            yield from search(GetItemSource(source, key), item, names, depth - 1)
    attributes = getattr(value, "__dict__", None)
    if attributes is not None:
        inherited = vars(type(value))
        for name in names:
            if name in attributes or name in inherited:
                item = attributes[name] if name in attributes else inherited[name]
                yield from search(AttrSource(source, name), item, names, depth - 1)
