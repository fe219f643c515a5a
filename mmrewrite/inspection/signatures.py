"""Say whether a rule can still take the calls that its target takes."""

from __future__ import annotations

from collections.abc import Callable
from inspect import Parameter
from typing import Any

from mmrewrite.core.annotations import signature_of
from mmrewrite.core.rule import Rule

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def misfit(rule: Rule, target: Any) -> str | None:
    """Say how the rule's parameters differ from its target's, or return None if they fit.

    `target` is what the rule's registry resolved. Builtins have no signature to compare.
    """
    kind = rule.registry.kind
    if kind == "function":
        return _compare(_parameters(rule.body, 1), _parameters(target.origin, 0))
    if kind == "module":
        return _compare(_parameters(rule.body, 0), _parameters(lambda module, cfg, **_: 0, 0))
    if kind == "symbolic" and isinstance(target, type):
        has_context = "setup_context" not in vars(target)
        forward = _parameters(getattr(target, "forward", None), int(has_context))
        return _compare(_parameters(rule.body, 2), forward)
    return None


def _parameters(function: Callable[..., Any] | None, skipped: int) -> list[Parameter] | None:
    try:
        found = list(signature_of(function).parameters.values())  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None
    return [p for index, p in enumerate(found) if index >= skipped or p.kind not in _POSITIONAL]


def _compare(ours: list[Parameter] | None, theirs: list[Parameter] | None) -> str | None:
    if ours is None or theirs is None:
        return None
    our_order, their_order = (
        [p.name for p in ps if p.kind in _POSITIONAL] for ps in (ours, theirs)
    )
    for index, name in enumerate(our_order):
        if name in their_order and their_order.index(name) != index:
            return (
                f"{name} is argument {their_order.index(name) + 1} of the target, not {index + 1}"
            )
    if lost := _without_place(theirs, ours):
        return f"the target takes {', '.join(p.name for p in lost)}, and the rule doesn't"
    if extra := [p for p in _without_place(ours, theirs) if p.default is p.empty]:
        return f"the rule needs {', '.join(p.name for p in extra)}, which the target doesn't take"
    return None


def _without_place(given: list[Parameter], taker: list[Parameter]) -> list[Parameter]:
    """List the parameters of `given` that `taker` has neither a position nor a name for."""
    kinds = {p.kind for p in taker}
    places = sum(p.kind in _POSITIONAL for p in taker)

    def has_place(index: int, parameter: Parameter) -> bool:
        if parameter.kind in _POSITIONAL and (index < places or Parameter.VAR_POSITIONAL in kinds):
            return True
        optional = parameter.default is not parameter.empty or parameter.kind not in _POSITIONAL
        named = any(p.name == parameter.name for p in taker)
        return named or (optional and Parameter.VAR_KEYWORD in kinds)

    return [
        p for index, p in enumerate(given) if p.kind not in _VARIADIC and not has_place(index, p)
    ]
