"""Record each torch call of a running model, after the active rules have had their say."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from mmrewrite.core.report import TargetRecord
from mmrewrite.graph.effects import erase
from mmrewrite.graph.layout import LEAF, TreeSpec, flatten_tree, is_tensor
from mmrewrite.graph.naming import method_name
from mmrewrite.graph.runtime import applied_rules, rule_gates
from mmrewrite.graph.tracing.callers import current_location, is_passed_straight_on, model_frames
from mmrewrite.graph.tracing.readings import READERS, read
from mmrewrite.graph.tracing.scalars import ScalarTracker
from mmrewrite.graph.tracing.symbols import is_symbol, plain, symbol_for
from mmrewrite.graph.tracing.values import Values
from mmrewrite.rewriters.context import current_activation
from mmrewrite.rewriters.interception import TABLE
from mmrewrite.torch_compat.torch_function import functional_bodies, mode_key
from mmrewrite.torch_compat.tracing import unobserved, version_of

_IGNORED = ("__repr__", "__format__", "_set_grad_enabled", "data_ptr", "untyped_storage")
_TENSOR_ATTRIBUTES = ("T", "mT", "H", "mH", "data", "real", "imag", "device")
# Where the functions that depend on the mode take their `training` flag.
_FLAG_POSITIONS = {"dropout": 2, "batch_norm": 5, "rrelu": 3}


@dataclass
class RetraceHints:
    """What earlier attempts found out: modules to inline, and layers and `F.*` to look inside."""

    inlined: set[int] = field(default_factory=set)
    opened: set[Any] = field(default_factory=set)
    static: bool = False

    def size(self) -> int:
        return len(self.inlined) + len(self.opened)


class OperationRecorder(TorchFunctionMode):
    def __init__(self, model: nn.Module, hints: RetraceHints):
        self.hints, self.paused = hints, False
        self.values = Values(model, hints.inlined, self._surroundings)
        self.scalars = ScalarTracker(self.values, hints.static)
        self._gates, self._records = rule_gates(), rule_records()
        self._autocast = _autocast_states()
        self._has_grad = True  # as the model set it; torch also clears it in an autograd function
        self._flag_read: tuple[Any, int, fx.Node] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        key = mode_key(func)
        rule = TABLE.get().get(key)
        if rule is not None and not rule.running:  # type: ignore[attr-defined]
            with self:
                return rule(*args, **kwargs)
        if key in self.hints.opened:
            with self:
                return functional_bodies()[key](*args, **kwargs)
        return self._dispatch(func, key, args, kwargs)

    def _dispatch(self, func: Any, key: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "call")
        is_getter = name == "__get__"
        if name == "_set_grad_enabled":
            self._has_grad = bool(args[0])
        if name == "__set__":
            stored = (args[0], func.__self__.__name__, args[1])
            return self.record("call_function", setattr, stored, {}, lambda: func(*args), True)
        name = getattr(func.__self__, "__name__", "") if is_getter else name
        with unobserved():
            if name in READERS:
                return read(self.scalars, func, name, args, kwargs)
        if name in _IGNORED or (is_getter and name not in _TENSOR_ATTRIBUTES):
            return func(*plain(args), **plain(kwargs))

        def run() -> Any:
            with self.opaque(key if key in functional_bodies() else None):
                return func(*plain(args), **plain(kwargs))

        if is_getter:
            return self.record("call_function", getattr, (args[0], name), {}, run, name=name)
        if name != "register_hook":
            self.refuse_functions((*args, *kwargs.values()), name)
        method = method_name(func)
        op = "call_method" if method else "call_function"
        return self.record(op, method or func, args, kwargs, run, _is_in_place(name, kwargs))

    def record(
        self,
        op: str,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        run: Callable[[], Any],
        in_place: bool = False,
        name: str | None = None,
    ) -> Any:
        """Run an operation and add it to the graph. `in_place`: it writes to its first tensor."""
        values, scope = self.values, self.values.scope
        name = name or str(getattr(target, "__name__", target))
        with unobserved():
            node_args, node_kwargs = self._with_flag(
                name, values.argument(args), values.argument(kwargs)
            )
            inputs = [leaf for _, leaf in flatten_tree((args, kwargs), is_leaf=values.is_leaf)[1]]
            versions = [(item, version_of(item)) for item in inputs if is_tensor(item)]
        result = run()
        with unobserved():
            changed = [item for item, version in versions if version_of(item) != version]
            changed = changed or [item for item, _ in versions[:1] if in_place]
            is_device = target is getattr and type(result) is torch.device
            spec, leaves = (
                (LEAF, [(None, result)])
                if is_device
                else flatten_tree(result, is_leaf=values.is_leaf)
            )
            if not leaves and not changed and (result is not None or not inputs):
                return result
            call = scope.emit(op, target, node_args, node_kwargs, name=name.replace(".", "_"))
            result, leaves = self.distinct(result, spec, leaves, {*map(id, changed)}, scope.entries)
            if changed:
                scope.note_writes(call, changed)
            scope.bind_results(call, spec, leaves)  # type: ignore[arg-type]
            if target != "__call__":
                _note_length_and_effect(call, spec, changed, is_device)
            for item in changed:
                scope.node_of(item)
            self.scalars.spread(name, inputs, [*changed, *(leaf for _, leaf in leaves)])
        return result

    def distinct(
        self, value: Any, spec: TreeSpec, leaves: Any, exempt: set[int], taken: Any
    ) -> Any:
        """Put a twin in place of each leaf that stands for something already, as nodes go by id."""
        seen: set[int] = set()
        twins = []
        for source, leaf in leaves:
            is_repeat = id(leaf) in seen or (id(leaf) in taken and id(leaf) not in exempt)
            seen.add(id(leaf))
            twins.append((source, self._twin(leaf) if is_repeat else leaf))
        if all(old is new for (_, old), (_, new) in zip(leaves, twins, strict=True)):
            return value, leaves
        return spec.unflatten(leaf for _, leaf in twins), twins

    def _twin(self, leaf: Any) -> Any:
        if is_tensor(leaf):
            return leaf.detach()
        if not is_symbol(leaf):
            return torch.device(str(leaf))
        twin = symbol_for(leaf.value, self.scalars)
        if self.scalars.is_data(leaf):
            self.scalars.add_data(twin)
        return twin

    @contextlib.contextmanager
    def opaque(self, key: Any = None) -> Iterator[None]:
        """Run what becomes one node. If a rule fires inside, the next attempt looks into `key`."""
        before, self.paused = sum(record.calls for record in self._records), True
        try:
            yield
        finally:
            self.paused = False
        if key is not None and sum(record.calls for record in self._records) != before:
            self.hints.opened.add(key)

    def refuse_functions(self, args: tuple[Any, ...], name: str) -> None:
        if any(inspect.isroutine(item) or isinstance(item, nn.Module) for item in args):
            self.scalars.refuse(
                f"passes a function to {name}, and a trace can't see what that computes. "
                "Call the function directly, or replace this call by a rule"
            )

    def read_flag(self, module: nn.Module, training: bool) -> None:
        """Assume that the mode stays, unless the flag turns out to go straight to a function."""
        node = self.values.attribute(module, "training", kind="flag")
        assumption = self.scalars.assume(node, training, "the training flag")
        frame = next(model_frames(), None)
        self._flag_read = (frame, frame.f_lasti, assumption) if frame and assumption else None

    def _with_flag(self, name: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
        last, self._flag_read = self._flag_read, None
        position = next((at for key, at in _FLAG_POSITIONS.items() if key in name), None)
        if last is None or position is None or name.endswith("_out"):
            return args, kwargs
        frame, read_at, assumption = last
        flag, expected, _ = assumption.args
        keyword = next((key for key in ("training", "train") if key in kwargs), None)
        given = kwargs[keyword] if keyword else args[position] if len(args) > position else None
        is_direct = frame is next(model_frames()) and is_passed_straight_on(frame, read_at)
        if (
            given is not expected
            or not is_direct
            or assumption.graph is not self.values.scope.graph
        ):
            return args, kwargs
        erase(assumption)
        if keyword:
            return args, {**kwargs, keyword: flag}
        return (*args[:position], flag, *args[position + 1 :]), kwargs

    def _surroundings(self) -> dict[str, Any]:
        has_grad = self._has_grad and not torch.is_inference_mode_enabled()
        context: list[tuple[Any, ...]] = [] if has_grad else [("no_grad",)]
        context += [
            ("autocast", *state) for state in _autocast_states() if state not in self._autocast
        ]
        if rules := applied_rules().union(name for name, gate in self._gates if gate.running):
            context.append(("rules", *sorted(rules)))
        return {"location": current_location(), "context": tuple(context)}


def rule_records() -> list[TargetRecord]:
    """The records of the rules that act while a model runs."""
    activation = current_activation()
    bindings = activation.plan.bindings.items() if activation else ()
    return [
        b.record for kind, some in bindings if kind.kind in ("source", "function") for b in some
    ]


def _autocast_states() -> list[tuple[str, Any, bool]]:
    return [
        (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        for device in ("cpu", "cuda")
    ]


def _is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    """Versions show most writes, but not those to inference tensors, or of dropout in eval mode."""
    named = name.endswith("_") and not name.endswith("__")
    return named or name == "__setitem__" or kwargs.get("inplace") is True


def _note_length_and_effect(
    call: fx.Node, spec: TreeSpec, changed: list[Any], is_device: bool
) -> None:
    if spec.kind in (tuple, list):
        call.meta["length"] = len(spec.items)
    elif call.meta.get("kind") == "nothing" and not changed:
        call.meta["effect"] = True  # an assertion, or whatever else is called for no result
    elif is_device:
        call.meta["optional"] = True
