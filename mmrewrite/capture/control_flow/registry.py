"""The rules that convert control flow. Their targets are found during a capture, not declared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mmrewrite.core.registry import Body, Registry, Target
from mmrewrite.core.rule import Rule


class ControlFlowRegistry(Registry):
    """Holds one rule for control flow on data, and one for control flow on sizes."""

    kind, order = "source", 10

    def register(self, subject: str, **options: Any) -> Callable[[Body], Body]:
        """Declare `rule(tree, request)` for the functions that branch on "data", or on "sizes"."""
        return self.declare(f"control flow on {subject}", subject=subject, **options)

    def resolve(self, rule: Rule, may_import: bool) -> Target:
        return Target(rule.options["subject"], rule.options["subject"])


CONTROL_FLOW = ControlFlowRegistry()
