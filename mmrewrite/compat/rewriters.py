"""mmdeploy's registries and context. Their rules go into mmrewrite's own registries."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from mmrewrite.compat import running
from mmrewrite.compat.constants import IR, Backend
from mmrewrite.core import conditions
from mmrewrite.core.conditions import installed_version
from mmrewrite.core.environment import Environment
from mmrewrite.core.registry import Body
from mmrewrite.core.targets import label_of
from mmrewrite.errors import ConfigError
from mmrewrite.graph import marks
from mmrewrite.rewriters import context, modules
from mmrewrite.rewriters.functions import FUNCTION_REWRITERS
from mmrewrite.rewriters.symbolics import SYMBOLICS_REGISTER


class _FunctionRewriter:
    """mmdeploy's registry of function rules, which get their context from `get_context`."""

    get_context = staticmethod(running.get_context)

    def register_rewriter(
        self,
        func_name: object,
        backend: str = Backend.DEFAULT,
        ir: str = IR.DEFAULT,
        extra_checkers: Any = None,
        **options: Any,
    ) -> Callable[[Body], Body]:
        """Declare a rule that takes just the target's arguments."""
        declare = FUNCTION_REWRITERS.register_rewriter(
            func_name, backend, ir=ir, extra_checkers=extra_checkers, **options
        )
        return _without_context(declare, func_name)


class _SymbolicRewriter:
    """mmdeploy's registry of symbolic rules, which get their context from `get_context`."""

    get_context = staticmethod(running.get_context)

    def register_symbolic(
        self,
        func_name: object,
        backend: str = Backend.DEFAULT,
        is_pytorch: bool = False,
        arg_descriptors: Sequence[str] | None = None,
        **options: Any,
    ) -> Callable[[Body], Body]:
        """Declare a symbolic that takes `(g, *args)`."""
        declare = SYMBOLICS_REGISTER.register_symbolic(
            func_name, backend, is_pytorch, arg_descriptors, **options
        )
        return _without_context(declare, func_name)


def _without_context(declare: Callable[[Any], Any], target: object) -> Callable[[Body], Body]:
    def record(body: Body) -> Body:
        declare(running.taking_context(body, label_of(target)) if callable(body) else body)
        return body

    return record


FUNCTION_REWRITER = _FunctionRewriter()
MODULE_REWRITER = modules.MODULE_REWRITERS
SYMBOLIC_REWRITER = _SymbolicRewriter()


class RewriterContext(context.RewriterContext):
    """mmrewrite's context, which can also be entered and left by calls."""

    def __init__(
        self, cfg: Any = None, backend: str | None = None, ir: str | None = None, **options: Any
    ):
        super().__init__(cfg, backend, ir=None if ir == IR.DEFAULT else ir, **options)

    def enter(self) -> None:
        """Put the rules in force, until `exit`."""
        self.__enter__()

    def exit(self) -> None:
        """Undo `enter`."""
        self.__exit__()


def patch_model(
    model: nn.Module,
    cfg: Any = None,
    backend: str | None = None,
    ir: str | None = None,
    recursive: bool = True,
    **options: Any,
) -> nn.Module:
    """Return a copy of `model` with the module rules applied. It shares the model's weights."""
    if not recursive:
        raise ConfigError(
            "patch_model always reaches submodules. To spare some, list their rules in "
            "rewrite_config.disable."
        )
    return modules.patch_model(model, cfg, backend, None if ir == IR.DEFAULT else ir, **options)


def mark(
    func_name: str | None = None, inputs: Any = None, outputs: Any = None, **attributes: Any
) -> Callable[[Body], Body]:
    """Mark a place to cut. Attributes are dropped, as no mark is left in the file to hold them."""
    return lambda body: marks.mark(func_name or body.__name__, inputs, outputs)(body)


class Checker(conditions.Checker):
    """A condition whose `check(env)` reads `env["backend"]`, `env["ir"]` or a library's version."""

    def __init_subclass__(cls) -> None:
        if check := vars(cls).get("check"):

            @functools.wraps(check)
            def with_dict(self: Checker, env: Any) -> bool:
                return check(self, _Facts(env) if isinstance(env, Environment) else env)

            cls.check = with_dict  # type: ignore[assignment, method-assign]

    def __repr__(self) -> str:
        return type(self).__name__


class BackendChecker(Checker):
    """Holds when the backend is `required_backend`. Unlike `backend=`, `DEFAULT` is no wildcard."""

    def __init__(self, required_backend: str):
        self.required_backend = Backend.get(required_backend)

    def check(self, env: Any) -> bool:
        """Say whether `env["backend"]` is the required one."""
        return bool(env["backend"] == self.required_backend)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.required_backend.value!r})"


class IRChecker(Checker):
    """Holds when the IR is `required_ir`. Unlike `ir=`, `DEFAULT` is no wildcard."""

    def __init__(self, required_ir: str):
        self.required_ir = IR.get(required_ir)

    def check(self, env: Any) -> bool:
        """Say whether `env["ir"]` is the required one."""
        return bool(env["ir"] == self.required_ir)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.required_ir.value!r})"


class _Facts(dict[str, Any]):
    """Any other key is a library, and gives its version, or None if it isn't installed."""

    def __init__(self, env: Environment):
        super().__init__(backend=Backend.get(env.backend), ir=IR.get(env.ir), cfg=env.cfg)

    def __missing__(self, library: str) -> str | None:
        return installed_version(library)

    def get(self, key: str, default: Any = None) -> Any:
        return default if self[key] is None else self[key]
