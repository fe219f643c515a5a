"""Import a library that only some features need."""

from __future__ import annotations

import importlib
from types import ModuleType

from mmrewrite.errors import ConfigError, summarize


def import_optional(module: str, need: str, install: str) -> ModuleType:
    """Import `module`, or raise a `ConfigError` with the `need` for it and what to `install`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{need} ({summarize(error)}). Install it with: pip install {install}"
        ) from error
