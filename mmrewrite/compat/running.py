"""Which rule is running, for `get_context()`. Dynamo traces this file, so keep it plain."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from mmrewrite.core.annotations import signature_of
from mmrewrite.errors import RuleError
from mmrewrite.rewriters.context import current_activation
from mmrewrite.rewriters.functions import FUNCTION_REWRITERS, Rewriter
from mmrewrite.rewriters.interception import suspended


class _Running(threading.local):
    def __init__(self) -> None:
        self.rules: tuple[tuple[tuple[str, ...], Rewriter], ...] = ()  # the innermost first


_running = _Running()


def taking_context(body: Callable[..., Any], target: str) -> Callable[..., Any]:
    """Wrap a rule that has no context argument as one that has."""
    name = getattr(body, "__name__", type(body).__name__)
    keys = (target, name, f"{body.__module__}.{getattr(body, '__qualname__', name)}")

    @functools.wraps(body)
    def rule(rewriter: Rewriter, /, *args: Any, **kwargs: Any) -> Any:
        outer = _running.rules
        _running.rules = ((keys, rewriter), *outer)
        try:
            return body(*args, **kwargs)
        finally:
            _running.rules = outer

    signature = signature_of(body)
    context = inspect.Parameter("_context", inspect.Parameter.POSITIONAL_ONLY)
    vars(rule)["__signature__"] = signature.replace(
        parameters=[context, *signature.parameters.values()]
    )
    return rule


def get_context(key: str | None = None) -> Rewriter:
    """Return the running rule's context, or that of the rule whose target or name is `key`."""
    for keys, rewriter in _running.rules:
        if key is None or key in keys:
            return rewriter
    return _context_of_idle_rule(key)


def _context_of_idle_rule(key: str | None) -> Rewriter:
    activation = current_activation()
    if key is None or activation is None:
        raise RuleError(
            "get_context() works only while a rule from mmrewrite.compat runs. A rule from "
            "mmrewrite itself gets its context as its first argument."
        )
    for rule, site, _ in activation.plan.bindings.get(FUNCTION_REWRITERS, ()):
        if key in (rule.label, rule.name):
            return Rewriter(rule, activation, suspended()(site.origin))
    raise RuleError(f"get_context({key!r}) names no rule or target that is in force.")


def running_backend() -> str | None:
    """Return the backend of the running rule, or else of the active context, or else None."""
    if _running.rules:
        return _running.rules[0][1].backend
    activation = current_activation()
    return activation.env.backend if activation else None
