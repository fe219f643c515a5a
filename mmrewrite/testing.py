"""Helpers for testing rules."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from mmrewrite.core.plugins import load_plugins
from mmrewrite.core.registry import set_aside_rules
from mmrewrite.rewriters.onnx_export import set_aside_extra_symbolics

__all__ = ["isolated_rules"]


@contextlib.contextmanager
def isolated_rules() -> Iterator[None]:
    """Start from no rules, built-in ones included. On exit all is as before. Backends stay."""
    load_plugins()  # now, or their rules would be declared inside and forgotten on exit
    with set_aside_rules(), set_aside_extra_symbolics():
        yield
