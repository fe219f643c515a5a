"""Rules that replace a model library's function while a model is captured."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

from mmrewrite.core.conditions import Checker
from mmrewrite.core.environment import Environment
from mmrewrite.core.plugins import Tier
from mmrewrite.core.registry import Body
from mmrewrite.core.selection import left_out_of_replay, tier_of
from mmrewrite.core.targets import TargetMissing
from mmrewrite.rewriters.context import current_activation
from mmrewrite.rewriters.sites import site_of
from mmrewrite.rules.operators.common import capture


@dataclass(frozen=True)
class CodeLooksLike(Checker):
    """Holds when `function` is imported, has just these `parameters`, and names all it `uses`."""

    function: str
    parameters: str
    uses: str

    def check(self, env: Environment) -> bool:
        try:
            origin = site_of(self.function, may_import=False).origin
        except TargetMissing:
            return False
        code = getattr(inspect.unwrap(origin), "__code__", None)
        return code is not None and _matches(code, self.parameters, self.uses)


@functools.cache
def _matches(code: CodeType, parameters: str, uses: str) -> bool:
    taken = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return list(taken) == parameters.split() and set(uses.split()) <= _names(code)


def _names(code: CodeType) -> set[str]:
    inner = (_names(item) for item in code.co_consts if isinstance(item, CodeType))
    texts = (item for item in code.co_consts if isinstance(item, str))
    return {*code.co_names, *texts}.union(*inner)


def replaces(function: str, *, uses: str, backend: str = "default") -> Callable[[Body], Body]:
    """Decorate `rule(origin, ...)`, which replaces `function` while `torch.export` traces.

    `function` is a dotted name. The rule is skipped unless the function has the rule's parameters
    after `origin`, and mentions each of the space-separated names in `uses`. The rule returns
    NotImplemented to leave a call to `origin`, the original function. `backend` limits the rule
    to that one.
    """

    def declare(rule: Any) -> Any:
        parameters = " ".join(rule.__code__.co_varnames[1 : rule.__code__.co_argcount])
        looks_right = CodeLooksLike(function, parameters, uses)
        return capture(function, backend=backend, extra_checkers=looks_right)(rule)

    return declare


def overridden_targets(replayed: bool = False) -> list[str]:
    """Return the targets, as dotted names, of the users' and plugins' rules now in force.

    With `replayed`, so are those that the check has switched off to run the original model.
    """
    activation = current_activation()
    if activation is None:
        return []
    rules = [binding.rule for each in activation.plan.bindings.values() for binding in each]
    if replayed:
        rules += left_out_of_replay(activation.plan, activation.env)
    return [rule.label for rule in rules if tier_of(rule) is not Tier.BUILTIN]
