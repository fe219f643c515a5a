"""Read and copy what a function declares, without evaluating its annotations.

From Python 3.14 they are evaluated on first use, and one may name what only a type checker imports.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return what `inspect.signature` does, with a forward reference for an undefined name."""
    if sys.version_info >= (3, 14):
        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def copy_annotations(source: Callable[..., Any], target: Callable[..., Any]) -> None:
    """Give `target` the annotations of `source`, still deferred if they were."""
    name = "__annotate__" if getattr(source, "__annotate__", None) else "__annotations__"
    setattr(target, name, getattr(source, name))
