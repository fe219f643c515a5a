"""What selection needs to know about one activation: the backend, the IR and the config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmrewrite.core.catalog import BACKENDS
from mmrewrite.core.rule import DEFAULT
from mmrewrite.errors import ConfigError, did_you_mean

REWRITE_KEYS = ("disable", "strict", "block_plugins")


@dataclass(frozen=True)
class Environment:
    """What a rule's conditions are checked against.

    `cfg` is the user's config. `disable`, `block_plugins` and `strict` are its `rewrite_config`.
    """

    backend: str
    ir: str
    cfg: Any
    disable: tuple[str, ...] = ()
    block_plugins: tuple[str, ...] = ()
    strict: bool = False
    without: frozenset[tuple[str, str]] = frozenset()  # definitions left out for a replay

    @classmethod
    def of(cls, cfg: Any, backend: object = None, ir: object = None) -> Environment:
        """Read a dict, an mmengine `Config` or None, and reconcile it with the arguments."""
        cfg = {} if cfg is None else cfg
        if not hasattr(cfg, "get"):
            raise ConfigError(f"cfg must be a dict, an mmengine Config or None, not {cfg!r}.")
        name = choose_backend(cfg, backend)
        options = section(cfg, "rewrite_config")
        for key in options:
            if key not in REWRITE_KEYS:
                hint = did_you_mean(key, REWRITE_KEYS) or f" Use {', '.join(REWRITE_KEYS)}."
                raise ConfigError(f"rewrite_config has no option {key!r}.{hint}")
        strict = options.get("strict") or False
        if not isinstance(strict, int):
            raise ConfigError(f"rewrite_config.strict must be true or false, not {strict!r}.")
        return cls(
            name,
            plain_name(ir) or _ir_of(cfg, name),
            cfg,
            _names(options, "disable"),
            _names(options, "block_plugins"),
            bool(strict),
        )


def plain_name(name: object) -> Any:
    """Accept an enum member wherever its value is meant."""
    return getattr(name, "value", name)


def section(cfg: Any, key: str) -> Mapping[str, Any]:
    """Return the dict under `key` in a config, or an empty one."""
    value = cfg.get(key) or {}
    if not isinstance(value, Mapping):
        raise ConfigError(f"{key} must be a dict, not {value!r}.")
    return value


def choose_backend(cfg: Any, backend: object, fallback: str = DEFAULT) -> str:
    """Return `backend`, or else the config's, or else `fallback`. The first two must agree."""
    given, configured = plain_name(backend), plain_name(section(cfg, "backend_config").get("type"))
    if given is not None and configured is not None and given != configured:
        raise ConfigError(
            f"backend={given!r} disagrees with the config's backend_config.type, "
            f"{configured!r}. Give only one of them."
        )
    name = next(name for name in (given, configured, fallback) if name is not None)
    if not isinstance(name, str):
        raise ConfigError(f"A backend is named by a string, not {name!r}.")
    return name


def _ir_of(cfg: Any, backend: str) -> str:
    if configured := section(cfg, "ir_config").get("type"):
        return str(plain_name(configured))
    if backend in BACKENDS:
        return BACKENDS[backend].ir
    return "onnx" if cfg.get("onnx_config") else DEFAULT


def _names(options: Mapping[str, Any], key: str) -> tuple[str, ...]:
    value = options.get(key) or ()
    names = (value,) if isinstance(value, str) else value
    if not isinstance(names, (list, tuple, set)) or not all(isinstance(n, str) for n in names):
        raise ConfigError(f"rewrite_config.{key} must be a list of names, not {value!r}.")
    return tuple(names)
