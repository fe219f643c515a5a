"""Record the calls of submodules and of autograd functions, and what a module does to itself."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from mmrewrite.core.annotations import signature_of
from mmrewrite.core.registry import all_rules
from mmrewrite.core.targets import TargetMissing
from mmrewrite.graph.layout import TreeSpec, flatten_tree, is_tensor
from mmrewrite.graph.module import member_name
from mmrewrite.graph.routine import Routine
from mmrewrite.graph.sources import LocalSource
from mmrewrite.graph.tracing.recorder import OperationRecorder
from mmrewrite.graph.tracing.scope import Scope
from mmrewrite.graph.tracing.symbols import plain
from mmrewrite.graph.tracing.values import tensors_of
from mmrewrite.rewriters.context import current_activation
from mmrewrite.rewriters.interception import apply_patch, open_scope
from mmrewrite.torch_compat.patches import TorchPatch
from mmrewrite.torch_compat.tracing import has_forward_hooks, members_of, unobserved

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_ANY_ARGUMENTS = signature_of(lambda *args, **kwargs: None)


class CallRecorder:
    """One attempt at a trace. `routines` collects a graph for each module that gets one, by id."""

    def __init__(self, model: nn.Module, recorder: OperationRecorder):
        self.model, self.recorder, self.values = model, recorder, recorder.values
        self.routines: dict[int, Routine] = {}
        self._fingerprints: dict[int, Any] = {}
        self._flags: dict[int, bool] = {}
        self._wrapped = _wrapped_by_rules(model)

    def is_layer(self, module: nn.Module) -> bool:
        """Say whether a module is kept as it is, and called as one operation."""
        if isinstance(module, torch.jit.ScriptModule):
            return True
        return (
            type(module).__module__.startswith(("torch.nn.", "torch.ao.nn."))
            and not isinstance(module, _CONTAINERS)
            and not has_forward_hooks(module)
            and "forward" not in vars(module)
            and id(module) not in self.recorder.hints.opened
            and id(module) not in self._wrapped
        )

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """The caller puts the model's attributes back afterwards."""
        wrap = functools.partial(functools.partial, functools.partial)
        handlers = {
            "__call__": wrap(self._call),
            "__getattr__": wrap(self._getattr),
            "__setattr__": wrap(self._setattr),
        }
        with contextlib.ExitStack() as undo:
            if current_activation() is None:
                open_scope(undo)
            apply_patch(undo, TorchPatch.MODULE_CALLS, handlers)
            for function in _autograd_functions(torch.autograd.Function):
                # Its `forward`, as callers hold `apply` already bound.
                make = wrap(self._apply, function)
                apply_patch(undo, TorchPatch.FUNCTION_CALLS, make, on=function)
            for module in self.model.modules():
                if "training" in vars(module):  # so that reading it reaches __getattr__
                    self._flags[id(module)] = vars(module).pop("training")
            yield

    def run_scope(self, scope: Scope, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Record `call` as the graph of the scope's module, and return its result."""
        values = self.values
        with unobserved():
            signature = _forward_signature(scope.module, args, kwargs)
            takes = self._add_inputs(scope, signature.bind(*args, **kwargs).arguments)
        result = call(*args, **kwargs)
        with unobserved():
            gives, leaves = flatten_tree(result, is_leaf=values.is_leaf)
            scope.close([values.node_for(leaf) for _, leaf in leaves])
        key, nested = id(scope.module), scope.parent is not None
        if nested:
            specs = {name: spec.key() for name, spec in (*takes.items(), ("", gives))}
            fingerprint = (scope.fingerprint(), specs)
            passes_on = any(id(leaf) in scope.parent.entries for _, leaf in leaves)  # type: ignore[union-attr]
            differs = self._fingerprints.setdefault(key, fingerprint) != fingerprint
            if differs or (passes_on and _is_mutable(gives)):
                values.inlined.add(key)
        self.routines.setdefault(key, Routine(scope.graph, signature, takes, gives, nested))
        return result

    def _add_inputs(self, scope: Scope, arguments: dict[str, Any]) -> dict[str, TreeSpec]:
        outer = scope.parent.entries if scope.parent else {}

        def is_leaf(value: Any) -> bool:
            return self.values.is_leaf(value) or (
                type(value) is torch.device and id(value) in outer
            )

        takes = {}
        for name, value in arguments.items():
            takes[name], leaves = flatten_tree(value, LocalSource(name), is_leaf, not scope.parent)
            for source, leaf in leaves:
                label = "_".join(
                    filter(None, "".join(c if c.isalnum() else " " for c in str(source)).split())
                )
                label = label.removeprefix("kwargs_")
                scope.bind(leaf, scope.emit("placeholder", label, name=label, source=source))
        return takes

    def _call(self, origin: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recorder, values = self.recorder, self.values
        if recorder.paused or id(module) not in values.paths or id(module) in values.inlined:
            return origin(module, *args, **kwargs)
        if any(scope.module is module for scope in values.scope.lineage()):
            values.inlined.add(id(module))
            return origin(module, *args, **kwargs)
        callee = values.attribute(module, kind="module")
        if any(id(tensor) not in values.paths for tensor in tensors_of(module).values()):
            self._open(module)  # it has been lent other weights, as by `functional_call`
        is_layer = self.is_layer(module)

        def run() -> Any:
            if not is_layer:
                return self._call_with_graph(origin, module, str(callee.target), args, kwargs)
            with recorder.opaque(
                None if isinstance(module, torch.jit.ScriptModule) else id(module)
            ):
                return origin(module, *plain(args), **plain(kwargs))

        in_place = is_layer and vars(module).get("inplace") is True
        name = f"{callee.name}_out"
        return recorder.record(
            "call_method", "__call__", (callee, *args), kwargs, run, in_place, name
        )

    def _call_with_graph(
        self, origin: Any, module: nn.Module, path: str, args: Any, kwargs: Any
    ) -> Any:
        seen: set[int] = set()

        def apart(value: Any) -> Any:
            """Each input needs an object of its own, even if the caller passes one twice."""
            spec, leaves = flatten_tree(value, is_leaf=self.values.is_leaf)
            made, leaves = self.recorder.distinct(value, spec, leaves, set(), seen)
            seen.update(id(leaf) for _, leaf in leaves)
            if made is not value and _is_mutable(spec):
                self.values.inlined.add(id(module))
            return made

        with unobserved():
            args, kwargs = [*map(apart, args)], {key: apart(item) for key, item in kwargs.items()}
        scope = self.values.enter(module, path)
        try:
            return self.run_scope(scope, functools.partial(origin, module), args, kwargs)
        finally:
            self.values.leave()

    def _open(self, module: nn.Module) -> None:
        """A layer that the model changes as it runs can't be kept whole, nor one that holds it."""
        if self.is_layer(module) and not isinstance(module, torch.jit.ScriptModule):
            holders = (item for item in self.model.modules() if module in item.modules())
            self.recorder.hints.opened.update(id(item) for item in holders if self.is_layer(item))

    def _getattr(self, origin: Any, module: nn.Module, name: str) -> Any:
        if name != "training" or id(module) not in self._flags:
            return origin(module, name)
        if not self.recorder.paused:
            self.recorder.read_flag(module, self._flags[id(module)])
        return self._flags[id(module)]

    def _setattr(self, origin: Any, module: nn.Module, name: str, value: Any) -> None:
        """Record a new value for a buffer, or for a tensor attribute that the model has read."""
        values = self.values
        is_ours = not self.recorder.paused and id(module) in values.paths
        if is_ours and (name == "training" or vars(module).get(name) is not value):
            self._open(module)
        old = tensors_of(module).get(name) if is_ours and is_tensor(value) else None
        if old is not None and old is not value:
            with unobserved():
                was_read = id(old) in values.paths and id(old) in values.scope.entries
                if was_read or name in members_of(module)[1]:
                    values.node_for(old)  # the model may hold the old value, and use it later
                    args = (
                        values.attribute(module, kind="module"),
                        member_name(name),
                        values.node_for(value),
                    )
                    values.scope.emit(
                        "call_function", setattr, args, name="store", kind="nothing", effect=True
                    )
        origin(module, name, value)

    def _apply(self, function: Any, origin: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An autograd function stays one operation, and so keeps its backward and its symbolic."""
        recorder = self.recorder
        if recorder.paused or torch.is_grad_enabled():  # the latter if `forward` is called directly
            return origin(*args, **kwargs)
        has_context = function.setup_context is torch.autograd.Function.setup_context
        given, name = args[has_context:], function.__name__
        recorder.refuse_functions(given, name)

        def run() -> Any:
            with recorder.opaque():
                return origin(*plain(args), **plain(kwargs))

        return recorder.record(
            "call_function", function.apply, given, kwargs, run, name=name.lower()
        )


def _autograd_functions(base: type) -> set[type]:
    """Find the subclasses that a model may call, which leaves out those of torch's machinery."""
    children: list[type] = base.__subclasses__()
    found = {item for child in children for item in _autograd_functions(child)}
    return found | {
        child
        for child in children
        if not child.__module__.startswith("torch.") or child.__module__ == "torch.utils.checkpoint"
    }


def _forward_signature(module: nn.Module, args: Any, kwargs: Any) -> inspect.Signature:
    """Return that of `forward`, without annotations, if it fits the call."""
    try:
        parameters = signature_of(module.forward).parameters.values()
        signature = inspect.Signature([item.replace(annotation=item.empty) for item in parameters])
        signature.bind(*args, **kwargs)
    except (TypeError, ValueError):
        return _ANY_ARGUMENTS
    return signature


def _is_mutable(spec: TreeSpec) -> bool:
    """A mutable container may be shared, so the tracer must not hand on a rebuilt one."""
    if spec.kind is None:
        return False
    return not issubclass(spec.kind, tuple) or any(_is_mutable(part) for _, part in spec.items)


def _wrapped_by_rules(model: nn.Module) -> set[int]:
    """Find the layers inside their own replacement, which as layers would be replaced again."""
    found = set()
    for rule in all_rules():
        if rule.registry.kind == "module":
            for module in (item for item in model.modules() if type(item) is rule.body):
                with contextlib.suppress(TargetMissing):
                    kind = rule.registry.resolve(rule, False).value
                    found |= {id(item) for item in module.modules() if type(item) is kind}
    return found
