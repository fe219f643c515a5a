"""Keep a rule on a model library's function to the code that the rule was written for."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

from mmrewrite.core.conditions import Checker
from mmrewrite.core.environment import Environment
from mmrewrite.core.registry import Body
from mmrewrite.core.targets import TargetMissing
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


def replaces(function: str, *, uses: str) -> Callable[[Body], Body]:
    """Declare `rule(origin, ...)` for a function with the same parameters as the rule.

    It is in force only while `torch.export` traces, and declines with NotImplemented.
    """

    def declare(rule: Any) -> Any:
        parameters = " ".join(rule.__code__.co_varnames[1 : rule.__code__.co_argcount])
        return capture(function, extra_checkers=CodeLooksLike(function, parameters, uses))(rule)

    return declare
