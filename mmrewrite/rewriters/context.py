"""The context that applies the rules for one backend, and restores everything on exit."""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from torch import nn

from mmrewrite.core.activation import Activation, plan_for
from mmrewrite.core.environment import Environment
from mmrewrite.core.report import RuleReport
from mmrewrite.errors import RuleError
from mmrewrite.rewriters.interception import open_scope
from mmrewrite.rewriters.modules import lift_outer_swaps
from mmrewrite.rewriters.onnx_export import serve_onnx_export, with_symbolics_registry

_entered: ContextVar[tuple[tuple[RewriterContext, Activation], ...]] = ContextVar(
    "mmrewrite_contexts", default=()
)


class RewriterContext:
    """Applies the rules for a backend to the current thread or task, inside a `with` block.

    `cfg` is a dict, an mmengine `Config` or None. With `model`, its submodules are swapped too.
    Extra keywords reach the rules. An inner context replaces an outer one until it exits.

    After entry, `report` says what each rule did, and `model` is the model to call: the one that
    was given, unless a module rule replaces its own class.
    """

    _without: frozenset[tuple[str, str]] = frozenset()
    _left_early = 0  # how often an outer context's exit has closed this one

    def __init__(
        self,
        cfg: Any = None,
        backend: str | None = None,
        *,
        ir: str | None = None,
        model: nn.Module | None = None,
        **options: Any,
    ):
        self.backend = Environment.of(cfg, backend, ir).backend
        self.cfg, self.model, self.report = cfg, model, RuleReport()
        self._ir, self._model, self._options = ir, model, options

    def __enter__(self) -> RewriterContext:
        env, plan = plan_for(self.cfg, self.backend, self._ir, without=self._without)
        activation = with_symbolics_registry(Activation(env, plan, self._options, self._model))
        try:
            activation.undo.callback(_entered.set, _entered.get())
            _entered.set((*_entered.get(), (self, activation)))
            open_scope(activation.undo)
            serve_onnx_export(activation)
            lift_outer_swaps(activation)
            activation.apply()
        except BaseException:
            activation.undo.close()
            raise
        self.model, self.report = activation.model, plan.report
        return self

    def __exit__(self, *exception: object) -> None:
        """Leave this context, and first any inner one that was left open."""
        entered = _entered.get()
        if not any(context is self for context, _ in entered):
            if not self._left_early:
                raise RuleError("This context was not entered in this thread or task.")
            self._left_early -= 1
            return
        for context, activation in reversed(entered):
            activation.undo.close()
            if context is self:
                return
            context._left_early += 1


def leaving_out(
    context: RewriterContext, definitions: Iterable[tuple[str, str]]
) -> RewriterContext:
    """Have `context` leave out some rules, with no change to the config that the others see."""
    context._without = frozenset(definitions)
    return context


def current_activation() -> Activation | None:
    """Return the innermost context's activation, if there is one."""
    entered = _entered.get()
    return entered[-1][1] if entered else None
