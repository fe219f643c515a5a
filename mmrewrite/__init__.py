"""Export an unedited PyTorch model to an inference backend, or name the line that is in the way."""

import importlib
from typing import TYPE_CHECKING, Any

from mmrewrite.errors import ConfigError, ExportError, MismatchError, RewriteError, RuleError

if TYPE_CHECKING:
    from mmrewrite.core.conditions import LibVersionChecker

__version__ = "0.1.0"

__all__ = [
    "ConfigError",
    "ExportError",
    "LibVersionChecker",
    "MismatchError",
    "RewriteError",
    "RuleError",
]

# Each name loads on first use, so that importing mmrewrite costs nothing.
_HOMES = {
    "LibVersionChecker": "core.conditions",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
