"""A rule: for this target, on this backend, do this instead."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mmrewrite.core.targets import label_of

if TYPE_CHECKING:
    from mmrewrite.core.conditions import Checker
    from mmrewrite.core.registry import Registry

DEFAULT = "default"

Definition = tuple[str, str]  # a rule's module and qualified name


@dataclass(frozen=True, eq=False)
class Rule:
    """One decorator call. A function under several decorators is several rules with one name."""

    registry: Registry
    target: object
    body: Callable[..., Any]
    backend: str = DEFAULT
    ir: str = DEFAULT
    checkers: tuple[Checker, ...] = ()
    optional: bool = False
    changes_results: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def name(self) -> str:
        return getattr(self.body, "__name__", type(self.body).__name__)

    @cached_property
    def module(self) -> str:
        return getattr(self.body, "__module__", None) or "__main__"

    @cached_property
    def definition(self) -> Definition:
        """The module and qualified name, which stay the same when a definition is run again."""
        return self.module, getattr(self.body, "__qualname__", self.name)

    @cached_property
    def label(self) -> str:
        """The target as a dotted name."""
        return label_of(self.target)

    @cached_property
    def location(self) -> str:
        """Where the body is defined, as `file:line`."""
        body = self.body.__init__ if isinstance(self.body, type) else self.body  # type: ignore[misc]
        body = inspect.unwrap(body)
        if hasattr(body, "__code__") and body.__module__ == self.module:
            return f"{body.__code__.co_filename}:{body.__code__.co_firstlineno}"
        return getattr(sys.modules.get(self.module), "__file__", None) or self.module

    def __str__(self) -> str:
        return f"{self.name} ({self.location})"
