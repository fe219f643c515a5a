"""Reach a private name so that, if it has moved, the error says which feature is affected."""

from __future__ import annotations

from typing import Any

from mmrewrite.core.moved_names import missing_name
from mmrewrite.core.targets import TargetMissing, find


def private(name: str, feature: str) -> Any:
    """Return what a dotted `name` refers to, or raise `ExportError` about the `feature`."""
    try:
        return find(name).value
    except TargetMissing as error:
        raise missing_name(name, name.partition(".")[0], feature) from error
