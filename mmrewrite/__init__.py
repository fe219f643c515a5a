"""Export an unedited PyTorch model to an inference backend, or name the line that is in the way."""

import importlib
from typing import TYPE_CHECKING, Any

from mmrewrite.errors import ConfigError, ExportError, MismatchError, RewriteError, RuleError

if TYPE_CHECKING:
    from mmrewrite.core.conditions import LibVersionChecker
    from mmrewrite.rewriters.context import RewriterContext
    from mmrewrite.rewriters.functions import FUNCTION_REWRITERS
    from mmrewrite.rewriters.modules import MODULE_REWRITERS, patch_model
    from mmrewrite.rewriters.onnx_export import register_extra_symbolics
    from mmrewrite.rewriters.symbolics import SYMBOLICS_REGISTER

__version__ = "0.1.0"

__all__ = [
    "FUNCTION_REWRITERS",
    "MODULE_REWRITERS",
    "SYMBOLICS_REGISTER",
    "ConfigError",
    "ExportError",
    "LibVersionChecker",
    "MismatchError",
    "RewriteError",
    "RewriterContext",
    "RuleError",
    "patch_model",
    "register_extra_symbolics",
]

# Each name loads on first use, so that importing mmrewrite costs nothing.
_HOMES = {
    "FUNCTION_REWRITERS": "rewriters.functions",
    "LibVersionChecker": "core.conditions",
    "MODULE_REWRITERS": "rewriters.modules",
    "RewriterContext": "rewriters.context",
    "SYMBOLICS_REGISTER": "rewriters.symbolics",
    "patch_model": "rewriters.modules",
    "register_extra_symbolics": "rewriters.onnx_export",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
