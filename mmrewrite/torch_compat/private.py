"""Reach a private name so that, if it has moved, the error says which feature is affected."""

from __future__ import annotations

from typing import Any

from mmrewrite.core.targets import TargetMissing, find
from mmrewrite.errors import ExportError


def private(name: str, feature: str) -> Any:
    try:
        return find(name).value
    except TargetMissing as error:
        raise ExportError(
            f"{feature} relies on {name}, which this version of {name.split('.')[0]} lacks. "
            "Upgrade mmrewrite, or install a version that it declares."
        ) from error
