"""What a graph's generated code calls. Saved modules refer to these functions by name."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from mmrewrite.core.rule import Definition
from mmrewrite.graph.errors import GraphError
from mmrewrite.graph.layout import TreeSpec
from mmrewrite.graph.sources import Source, follow
from mmrewrite.rewriters.context import current_activation
from mmrewrite.rewriters.functions import FUNCTION_REWRITERS
from mmrewrite.rewriters.interception import TABLE


class _Applied(threading.local):
    rules: frozenset[Definition] = frozenset()


_applied = _Applied()


def assume(value: Any, expected: Any, what: str) -> None:
    """Refuse a call on which Python code would have gone another way than it did when traced."""
    if (bool(value) if isinstance(expected, bool) else value) != expected:
        raise GraphError(
            f"This module was traced for one case of {what}: it was {expected!r}, and now it is "
            f"{value!r}. Trace the model again for this case."
        )


def pick(result: Any, source: Source) -> Any:
    """One value out of a call's several."""
    return follow(result, source)


def updated(tensor: Any, *writers: Any) -> Any:
    """`tensor`, after `writers` have changed it in place."""
    return tensor


def rebuild(spec: TreeSpec, *leaves: Any) -> Any:
    return spec.unflatten(leaves)


@contextlib.contextmanager
def already_applied(*definitions: Definition) -> Iterator[None]:
    """Run operations that came out of these function rules, which must not rewrite them again."""
    held = [gate for name, gate in rule_gates() if name in definitions and not gate.running]
    before = _applied.rules
    _applied.rules = before.union(definitions)
    for gate in held:
        gate.running = True
    try:
        yield
    finally:
        _applied.rules = before
        for gate in held:
            gate.running = False


def applied_rules() -> frozenset[Definition]:
    return _applied.rules


def rule_gates() -> list[tuple[Definition, Any]]:
    """List the function rules in force, each with the `Once` that says whether it is running."""
    activation, table = current_activation(), TABLE.get()
    bindings = activation.plan.bindings.get(FUNCTION_REWRITERS, ()) if activation else ()
    gates = [(binding.rule.definition, table.get(binding.target.key)) for binding in bindings]
    return [(name, gate) for name, gate in gates if hasattr(gate, "running")]
