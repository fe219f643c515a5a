"""Turn `model(inputs)` into a task's outputs, by one rule on `forward` for each task."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mmrewrite import FUNCTION_REWRITERS
from mmrewrite.plugins import Checker, overridden_targets

# From the model, its batch of images and the `codebase_config`.
Outputs = Callable[[Any, Tensor, Mapping[str, Any]], Tensor | tuple[Tensor, ...]]


def codebase_config(cfg: Any) -> Mapping[str, Any]:
    """Return that section of a deploy config, or an empty dict."""
    return cfg.get("codebase_config") or {}


@dataclass(frozen=True)
class TaskIs(Checker):
    """Holds when the config names this `codebase_config.task`, and doesn't ask for raw outputs."""

    task: str

    def check(self, env: Any) -> bool:
        section = codebase_config(env.cfg)
        task = section.get("task")
        return getattr(task, "value", task) == self.task and not section.get("raw_outputs")


def outputs_of(task: str, *bases: str) -> Callable[[Outputs], Outputs]:
    """Decorate the function that gives `task`'s outputs for every model of the classes `bases`.

    The check's reference runs it too, with no other rule, and so gets the unrewritten `predict`.
    """

    def declare(outputs: Outputs) -> Outputs:
        def rule(rewriter: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            given = [*args, *kwargs.values()]
            if len(given) != 1 or not isinstance(given[0], Tensor) or _has_own_rule(model):
                return rewriter.origin_func(model, *args, **kwargs)
            return outputs(model, given[0], codebase_config(rewriter.cfg))

        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(rule, name, getattr(outputs, name))
        options: dict[str, Any] = {"extra_checkers": TaskIs(task), "changes_results": True}
        for base in bases:
            FUNCTION_REWRITERS.register_rewriter(f"{base}.forward", **options)(rule)
        return outputs

    return declare


def _has_own_rule(model: Any) -> bool:
    """A user's rule on `forward` expects the raw outputs from its original, as does its check."""
    methods = tuple(f".{each.__name__}.forward" for each in type(model).__mro__)
    return any(f".{target}".endswith(methods) for target in overridden_targets(replayed=True))
