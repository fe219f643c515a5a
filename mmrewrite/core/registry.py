"""Registries collect rules. Declaring a rule changes nothing until a context is entered."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mmrewrite.core.environment import plain_name
from mmrewrite.core.rule import DEFAULT, Definition, Rule
from mmrewrite.errors import RuleError, did_you_mean

if TYPE_CHECKING:
    from mmrewrite.core.activation import Activation, Lowering
    from mmrewrite.core.conditions import Checker
    from mmrewrite.core.selection import Binding

Body = TypeVar("Body", bound=Callable[..., Any])

_KEYWORDS = ("backend", "extra_checkers", "optional", "changes_results")
_rules: dict[Hashable, Rule] = {}


class Target(NamedTuple):
    """A resolved target. Rules of one registry compete when their keys are equal."""

    key: Hashable
    value: Any


class Registry(ABC):
    """One kind of rule. A kind says how to find its targets and how to apply its rules."""

    kind: str
    order: int  # registries apply and lower in ascending order

    @abstractmethod
    def resolve(self, rule: Rule, may_import: bool) -> Target:
        """Find the rule's target, or raise `TargetMissing`."""

    def apply(self, bindings: Sequence[Binding], activation: Activation) -> None:  # noqa: B027
        """Put the selected rules in force when a context is entered."""

    def lower(self, bindings: Sequence[Binding], lowering: Lowering) -> None:  # noqa: B027
        """Add the selected rules to an export that is about to begin."""

    def declare(
        self,
        target: object,
        /,
        backend: str = DEFAULT,
        ir: str | None = None,
        extra_checkers: Checker | Sequence[Checker] | None = None,
        optional: bool = False,
        changes_results: bool = False,
        **options: Any,
    ) -> Callable[[Body], Body]:
        """Return a decorator that records its argument as a rule for `target`."""
        backend, ir_name = plain_name(backend), plain_name(ir) or DEFAULT
        if not isinstance(backend, str) or not isinstance(ir_name, str):
            raise RuleError(
                f"backend and ir must be strings, not {backend!r} and {ir_name!r}. "
                "Stack the decorator to serve several backends."
            )
        checkers = _as_checkers(extra_checkers)
        _refuse_misspellings(options)

        def record(body: Body) -> Body:
            if not callable(body):
                raise RuleError(f"A {self.kind} rule must be a function or class, not {body!r}.")
            _add(
                Rule(
                    self,
                    target,
                    body,
                    backend,
                    ir_name,
                    checkers,
                    optional,
                    changes_results,
                    options,
                )
            )
            return body

        return record


def all_rules() -> list[Rule]:
    return list(_rules.values())


def result_preserving_rules() -> set[Definition]:
    """Return the rules that must not change results, and so are off in the original model."""
    return {rule.definition for rule in all_rules() if not rule.changes_results}


@contextlib.contextmanager
def set_aside_rules() -> Iterator[None]:
    """Start from no rules, and on exit forget those declared since."""
    before = dict(_rules)
    _rules.clear()
    try:
        yield
    finally:
        _rules.clear()
        _rules.update(before)


def _add(rule: Rule) -> None:
    target = rule.target if isinstance(rule.target, str) else id(rule.target)
    conditions = tuple(_state_of(checker) for checker in rule.checkers)
    key = (rule.registry.kind, rule.definition, target, rule.backend, rule.ir, conditions)
    _rules.pop(key, None)
    _rules[key] = rule


def _state_of(checker: Checker) -> tuple[str, str]:
    """Identify a condition by class name and fields, as a rerun cell makes both objects anew."""
    return type(checker).__qualname__, repr(getattr(checker, "__dict__", checker))


def _as_checkers(given: Checker | Sequence[Checker] | None) -> tuple[Checker, ...]:
    checkers = tuple(given) if isinstance(given, Sequence) else () if given is None else (given,)
    if not all(hasattr(checker, "check") for checker in checkers):
        raise RuleError(f"extra_checkers takes objects with a check(env) method, not {given!r}.")
    return checkers


def _refuse_misspellings(options: dict[str, Any]) -> None:
    """Extra keywords reach the rule, so `backned=` would silently apply it to every backend."""
    for name in options:
        near = [known for known in _KEYWORDS if len(set(name) ^ set(known)) <= 1]
        if hint := did_you_mean(name, (k for k in near if abs(len(k) - len(name)) <= 1)):
            raise RuleError(f"A rule has no option {name!r}.{hint}")
