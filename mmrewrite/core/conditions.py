"""Conditions that limit a rule to some environments."""

from __future__ import annotations

import contextlib
import functools
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING

from packaging.version import InvalidVersion, Version

from mmrewrite.errors import RuleError

if TYPE_CHECKING:
    from mmrewrite.core.environment import Environment


class Checker(ABC):
    """A condition for `extra_checkers=`. Its `repr` is the reason given for a skipped rule."""

    @abstractmethod
    def check(self, env: Environment) -> bool:
        """Say whether the rule applies, given `env.backend`, `env.ir` and `env.cfg`."""


@dataclass(frozen=True)
class LibVersionChecker(Checker):
    """Holds when `lib` is installed at a version within the bounds, both of which are inclusive."""

    lib: str
    min_version: str | None = None
    max_version: str | None = None

    def __post_init__(self) -> None:
        for bound in (self.min_version, self.max_version):
            if bound is not None and (not isinstance(bound, str) or _release(bound) is None):
                raise RuleError(f"{bound!r} is not a version. Give a string such as '2.10.0'.")

    def check(self, env: Environment) -> bool:
        text = installed_version(self.lib) or getattr(
            sys.modules.get(self.lib), "__version__", None
        )
        version = _release(text)
        if version is None:
            return False
        return (
            (_release(self.min_version) or version)
            <= version
            <= (_release(self.max_version) or version)
        )


@functools.cache
def _release(text: str | None) -> Version | None:
    """Parse a version without its build or pre-release tag: 2.14.1+cpu is 2.14.1."""
    try:
        return Version(Version(str(text)).base_version)
    except InvalidVersion:
        return None


@functools.cache
def installed_version(lib: str) -> str | None:
    for name in (lib, f"{lib}-gpu"):  # onnxruntime-gpu is installed in place of onnxruntime
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None
