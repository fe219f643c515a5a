"""Function rules: run a rule in place of a function, method or property."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from mmrewrite.core.activation import Activation
from mmrewrite.core.annotations import signature_of
from mmrewrite.core.registry import Body, Registry, Target
from mmrewrite.core.rule import DEFAULT, Rule
from mmrewrite.core.selection import Binding
from mmrewrite.rewriters.interception import TABLE, Function, Once, redirect
from mmrewrite.rewriters.sites import site_of
from mmrewrite.torch_compat.dynamo import run_when_traced


class Rewriter:
    """A rule's first argument: `origin_func`, `cfg`, `backend`, and any extra keywords."""

    def __init__(self, rule: Rule, activation: Activation, origin_func: Function | None):
        vars(self).update(rule.options, **activation.options)
        self.origin_func = origin_func
        self.cfg = activation.env.cfg
        self.backend = activation.env.backend


class FunctionRegistry(Registry):
    """The rules that replace a function, method or property."""

    kind, order = "function", 20

    def register_rewriter(
        self, func_name: object, backend: str = DEFAULT, **options: Any
    ) -> Callable[[Body], Body]:
        """Declare the decorated function as the replacement of `func_name`.

        `func_name` is a dotted name or the function itself. The rule is called as
        `rule(rewriter, *args, **kwargs)`. `ir`, `extra_checkers`, `optional` and `changes_results`
        are options of every rule; any other keyword becomes an attribute of `rewriter`.
        """
        return self.declare(func_name, backend, **options)

    def resolve(self, rule: Rule, may_import: bool) -> Target:
        site = site_of(rule.target, may_import)
        return Target(site.key, site)

    def apply(self, bindings: Sequence[Binding], activation: Activation) -> None:
        counters = TABLE.get()
        for binding in bindings:
            counter = f"calls of {id(binding.rule)}"
            counters[counter] = binding.record.fire
            redirect(
                activation.undo,
                binding.target,
                functools.partial(_bind, binding, activation, counter),
            )


def _bind(binding: Binding, activation: Activation, counter: str, origin: Function) -> Function:
    body, rewriter = binding.rule.body, Rewriter(binding.rule, activation, origin)
    unwanted = _unwanted_keywords(body, origin) if binding.target.how == "mode" else {}

    def run_rule(*args: Any, **kwargs: Any) -> Any:
        count_call(counter)
        if unwanted:
            kwargs = {
                k: v for k, v in kwargs.items() if k not in unwanted or not _is(v, unwanted[k])
            }
        return body(rewriter, *args, **kwargs)

    return Once(run_rule, origin)


@run_when_traced
def count_call(counter: str) -> None:
    """Count a call. Were Dynamo to trace this, it would recompile for every new count."""
    if fire := TABLE.get().get(counter):
        fire()


def _is(value: object, default: object) -> bool:
    return value is default or (type(value) is type(default) and value == default)


@functools.lru_cache(maxsize=4096)
def _unwanted_keywords(body: Function, origin: Function) -> dict[str, Any]:
    """`F.*` hand their defaults to a mode as keywords. List those that the rule doesn't take."""
    if not inspect.isfunction(origin):
        return {}
    taken = signature_of(body).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
        return {}
    parameters = signature_of(origin).parameters
    return {name: item.default for name, item in parameters.items() if name not in taken}


FUNCTION_REWRITERS = FunctionRegistry()
