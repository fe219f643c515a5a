"""Load the built-in rules and backends, and those of installed plugins, by the same route."""

from __future__ import annotations

import enum
import fnmatch
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mmrewrite.core.catalog import BACKENDS
from mmrewrite.core.moved_names import explaining_moved_names
from mmrewrite.errors import RuleError, summarize

if TYPE_CHECKING:
    from importlib import metadata

GROUP = "mmrewrite.plugins"
BLOCK_VARIABLE = "MMREWRITE_BLOCK_PLUGINS"

_lock = threading.RLock()


class Tier(enum.IntEnum):
    """Whose rule it is. A higher tier wins."""

    BUILTIN = 0
    PLUGIN = 1
    USER = 2


@dataclass
class Plugin:
    name: str
    package: str
    module: str
    tier: Tier = Tier.PLUGIN
    roots: frozenset[str] = frozenset()  # the top-level modules that its package installs
    tried: bool = False
    error: str | None = None

    def is_blocked(self, patterns: Sequence[str]) -> bool:
        blocked = [*patterns, *os.environ.get(BLOCK_VARIABLE, "").replace(",", " ").split()]
        return self.tier is Tier.PLUGIN and any(
            fnmatch.fnmatchcase(name, pattern)
            for name in (self.name, self.package)
            for pattern in blocked
        )


@functools.cache
def installed_plugins() -> tuple[Plugin, ...]:
    """List the built-in plugins, and then the installed ones by name."""
    from importlib import metadata  # slow to import, and a built-in backend runs without it

    built_in = [
        Plugin(name, "mmrewrite", f"mmrewrite.{name}", Tier.BUILTIN)
        for name in ("backends", "builtin")
    ]
    points = sorted(metadata.entry_points(group=GROUP), key=lambda point: point.name)
    return (*built_in, *map(_declared_by, points))


def _declared_by(point: metadata.EntryPoint) -> Plugin:
    module = point.value.partition(":")[0].partition("[")[0].strip()
    if point.dist is None:
        return Plugin(point.name, point.name, module)
    roots = frozenset((point.dist.read_text("top_level.txt") or "").split())
    return Plugin(point.name, point.dist.name, module, roots=roots)


def load_plugins(block: Sequence[str] = (), strict: bool = False) -> None:
    """Import each plugin that isn't blocked, once. One that fails doesn't stop the others."""
    with _lock:
        for plugin in installed_plugins():
            if plugin.is_blocked(block):
                continue
            if not plugin.tried:
                _load(plugin)
            if strict and plugin.error:
                raise RuleError(plugin.error)


def load_backend(name: str) -> None:
    """Import plugins until one has declared this backend. The built-in rules are left unloaded."""
    importlib.import_module("mmrewrite.backends")
    load_plugins_until(lambda: name in BACKENDS)


def load_plugins_until(is_found: Callable[[], bool]) -> None:
    """Import installed plugins, one at a time, for as long as `is_found()` is false."""
    with _lock:
        for plugin in () if is_found() else installed_plugins():
            is_due = plugin.tier is Tier.PLUGIN and not (plugin.tried or plugin.is_blocked(()))
            if is_due and not is_found():
                _load(plugin)


def _load(plugin: Plugin) -> None:
    backends = dict(BACKENDS)
    try:
        with explaining_moved_names():
            importlib.import_module(plugin.module)
    except (Exception, SystemExit) as error:
        if plugin.tier is Tier.BUILTIN:
            raise
        BACKENDS.clear()  # selection skips the rules that it got as far as declaring
        BACKENDS.update(backends)
        plugin.tried = True
        plugin.error = (
            f"The plugin {plugin.name!r} of package {plugin.package} failed to import "
            f"({summarize(error)}). Repair it, or block it with {BLOCK_VARIABLE}={plugin.name}."
        )
        warnings.warn(plugin.error, stacklevel=2)
    plugin.tried = True


@functools.cache
def plugin_of(module: str) -> Plugin | None:
    """Return the plugin whose package holds `module`, or None for a user's own code."""
    parts = module.split(".")

    def shared_parts(plugin: Plugin) -> int:
        theirs = plugin.module.split(".")
        shared = sum(parts[:n] == theirs[:n] for n in range(1, len(theirs) + 1))
        return shared or int(parts[0] in plugin.roots)

    nearest = max(installed_plugins(), key=shared_parts)
    return nearest if shared_parts(nearest) else None
