"""Module rules: put a replacement where each submodule of a given class stands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from mmrewrite.core.activation import Activation, plan_for
from mmrewrite.core.annotations import signature_of
from mmrewrite.core.registry import Body, Registry, Target
from mmrewrite.core.rule import DEFAULT, Rule
from mmrewrite.core.selection import Binding
from mmrewrite.core.targets import TargetMissing, find
from mmrewrite.errors import RuleError, summarize
from mmrewrite.rewriters.interception import suspended
from mmrewrite.rewriters.module_state import Changes, Snapshot, copy_sharing_tensors
from mmrewrite.torch_compat.tracing import members_of

_in_force: dict[int, Changes] = {}  # by the id of the model that a context has changed


class ModuleRegistry(Registry):
    """The rules that replace the submodules of a class."""

    kind, order = "module", 30

    def register_rewrite_module(
        self, module_type: object, backend: str = DEFAULT, **options: Any
    ) -> Callable[[Body], Body]:
        """Declare the decorated class as the replacement of modules of exactly `module_type`.

        It is built as `Replacement(module, cfg, **extra_keywords)`, once for each module, after
        the module's own children have been replaced.
        """
        return self.declare(module_type, backend, **options)

    def resolve(self, rule: Rule, may_import: bool) -> Target:
        kind = rule.target
        if isinstance(kind, str):
            kind = find(kind, may_import=may_import).value
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise TargetMissing("It is not a subclass of torch.nn.Module.")
        return Target(id(kind), kind)

    def apply(self, bindings: Sequence[Binding], activation: Activation) -> None:
        model = activation.model
        if model is None:
            return
        snapshot = Snapshot(model)
        try:
            activation.model = _Replacer(bindings, activation).replace(model)
        finally:
            changes = _in_force[id(model)] = snapshot.changes()
            activation.undo.callback(_in_force.pop, id(model), None)
            activation.undo.callback(changes.revert)


def lift_outer_swaps(activation: Activation) -> None:
    """Undo an outer context's module rules on the model, until this activation ends."""
    key = id(activation.model)
    if outer := _in_force.pop(key, None):
        outer.revert()
        activation.undo.callback(_in_force.__setitem__, key, outer)
        activation.undo.callback(outer.replay)


class _Replacer:
    def __init__(self, bindings: Sequence[Binding], activation: Activation):
        self.bindings = {binding.target: binding for binding in bindings}
        self.replacements = {binding.rule.body for binding in bindings}
        self.activation = activation
        self.done: dict[nn.Module, nn.Module] = {}

    def replace(self, module: nn.Module) -> nn.Module:
        """Replace from the leaves up. A module that stands in two places is replaced once."""
        if module not in self.done:
            self.done[module] = module
            if type(module) not in self.replacements:  # or a patched model would be patched twice
                *_, children = members_of(module)  # unlike named_children, it repeats a tied one
                for name, child in list(children.items()):
                    children[name] = child if child is None else self.replace(child)
            if binding := self.bindings.get(type(module)):
                self.done[module] = self._build(binding, module)
        return self.done[module]

    def _build(self, binding: Binding, module: nn.Module) -> nn.Module:
        rule = binding.rule
        options = _accepted(rule.body, {**rule.options, **self.activation.options})
        existing, training = set(module.modules()), module.training
        try:
            with suspended():
                replacement = rule.body(module, self.activation.env.cfg, **options)
            fresh = [item for item in replacement.modules() if item not in existing]
        except Exception as error:
            raise RuleError(
                f"The rule {rule} could not replace a {type(module).__name__}: {summarize(error)}. "
                "It is called as (module, cfg, **kwargs) and must give an nn.Module."
            ) from error
        for item in fresh:
            item.training = item.training and training
        binding.record.fire()
        return replacement


def _accepted(body: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """A context's extra keywords go to every rule, so pass a rule only those that it takes."""
    parameters = signature_of(body).parameters if options else {}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return options
    return {name: value for name, value in options.items() if name in parameters}


def patch_model(
    model: nn.Module,
    cfg: Any = None,
    backend: str | None = None,
    ir: str | None = None,
    **options: Any,
) -> nn.Module:
    """Return a copy of `model` with the module rules applied. It shares the model's weights."""
    env, plan = plan_for(cfg, backend, ir)
    activation = Activation(env, plan, options)
    bindings = plan.bindings.get(MODULE_REWRITERS, [])
    return _Replacer(bindings, activation).replace(copy_sharing_tensors(model))


MODULE_REWRITERS = ModuleRegistry()
