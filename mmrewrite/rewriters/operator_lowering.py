"""Offer each call of an operator to its rules while a model is captured, decomposed and translated."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

from mmrewrite.core.activation import Activation, Lowering
from mmrewrite.core.selection import Binding
from mmrewrite.errors import RuleError
from mmrewrite.internals.operators import KEEP, has_fakes, is_recording
from mmrewrite.rewriters.onnx_builder import Builder, Value, constant, full
from mmrewrite.rewriters.onnx_builder.builder import dtype_of
from mmrewrite.rewriters.operator_call import OperatorCall, any_complex, bind

FOLDED = "mmrewrite_folded"  # in a node's meta: its results, where they are known at export


class Chain:
    """The rules for one overload, in the order in which they are asked."""

    def __init__(self, op: Any, bindings: Sequence[Binding], activation: Activation):
        self._op, self._bindings, self._activation = op, bindings, activation
        self._running: set[int] = set()  # inside a rule, its own operator goes to the next
        self.has_shapes = any(binding.rule.options["shapes"] for binding in bindings)

    def takers(self, args: Any, kwargs: Any) -> Iterator[tuple[Binding, OperatorCall]]:
        unwanted = "real" if any_complex((*args, *kwargs.values())) else "complex"
        env = self._activation.env
        for binding in self._bindings:
            options = binding.rule.options
            if options["numbers"] == unwanted or id(binding) in self._running:
                continue
            extras = {**self._activation.options, **options, "cfg": env.cfg, "backend": env.backend}
            call = OperatorCall(self._op, args, kwargs, extras)
            if options["when"] is None or options["when"](call):
                yield binding, call

    def decompose(self, *args: Any, **kwargs: Any) -> Any:
        for binding, call in self.takers(args, kwargs):
            if binding.rule.options["form"] == "translation":
                return KEEP
            result = self._run(binding, call)
            if result is not NotImplemented:
                if is_recording():
                    _fire(binding, call)
                return result
        return NotImplemented

    def shapes(self, *args: Any, **kwargs: Any) -> Any:
        for binding, call in self.takers(args, kwargs):
            shapes = binding.rule.options["shapes"]
            if shapes:
                return call.run(shapes, ()) if callable(shapes) else self._run(binding, call)
        return NotImplemented

    def _run(self, binding: Binding, call: OperatorCall) -> Any:
        self._running.add(id(binding))
        try:
            return call.run(binding.rule.body, [call])
        finally:
            self._running.discard(id(binding))


def _fire(binding: Binding, call: OperatorCall) -> None:
    record = binding.record
    record.fire()
    record.notes = tuple(dict.fromkeys((*record.notes, *call.notes)))


def hand_over_translations(program: Any, chains: Mapping[Any, Chain], lowering: Lowering) -> Any:
    """Give each node that a rule translates a target of its own, for `lowering.translations`.

    The exporter picks a translation by target alone, so this is how a rule takes only some calls.
    """
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            if node.op != "call_function":
                continue
            if FOLDED in node.meta:
                _retarget(node, _folded(node), lowering)
            elif node.target in chains:
                args, kwargs = map_arg((node.args, node.kwargs), lambda n: n.meta.get("val"))
                for binding, call in chains[node.target].takers(args, kwargs):
                    if binding.rule.options["form"] == "translation":
                        _retarget(node, _translation(node, binding, call), lowering)
                        break
    return program


def _retarget(node: torch.fx.Node, translate: Callable[..., Any], lowering: Lowering) -> None:
    op = node.target

    def target(*args: Any, **kwargs: Any) -> Any:
        return node.meta.get("val") if has_fakes([args, kwargs]) else op(*args, **kwargs)

    target.__name__ = target.__qualname__ = str(op).replace(".", "_")
    node.target = target
    lowering.translations[target] = translate


def _translation(node: torch.fx.Node, binding: Binding, call: OperatorCall) -> Callable[..., Any]:
    def translate(*args: Any, **kwargs: Any) -> Any:
        g = Builder(call, node)
        with g.adding_to(g.nodes):
            if all(_is_empty(result) for result in g.results):
                made = [full(_dims(result), 0, dtype_of(result)) for result in g.results]
            else:
                given = bind(call.op, _values(args, node.args), _values(kwargs, node.kwargs))
                made = call.run(binding.rule.body, [g], given)
            _fire(binding, call)
            return _outputs(g, node, made, str(binding.rule))

    return translate


def _folded(node: torch.fx.Node) -> Callable[..., Any]:
    call = OperatorCall(node.target, (), {}, {"cfg": None, "backend": None})

    def translate(*args: Any, **kwargs: Any) -> Any:
        g = Builder(call, node)
        with g.adding_to(g.nodes):
            return _outputs(g, node, [constant(t) for t in node.meta[FOLDED]], "that folds weights")

    return translate


def _outputs(g: Builder, node: torch.fx.Node, made: Any, rule: str) -> Any:
    """The exporter renames what it is given, so each output gets a node of its own."""
    made = list(made) if isinstance(made, (list, tuple)) else [made]
    if len(made) != len(g.results) or not all(isinstance(value, Value) for value in made):
        raise RuleError(f"The rule {rule} must return {len(g.results)} values, not {made!r}.")
    outputs = [
        g.op("Identity", value.to(dtype_of(result))).onnx
        for value, result in zip(made, g.results, strict=True)
    ]
    return outputs if isinstance(node.meta.get("val"), (list, tuple)) else outputs[0]


def _values(translated: Any, original: Any) -> Any:
    """Pair the exporter's arguments with the node's own, which know their dtypes and shapes."""
    if isinstance(original, torch.fx.Node):
        example = original.meta.get("val")
        return Value(translated, dtype_of(example), _dims(example))
    if isinstance(original, Mapping):
        return {key: _values(translated[key], item) for key, item in original.items()}
    if isinstance(original, (list, tuple)):
        return [_values(*pair) for pair in zip(translated, original, strict=True)]
    return original


def _dims(example: Any) -> list[int | None]:
    if not isinstance(example, torch.Tensor):
        return []
    dims = [size if isinstance(size, int) else None for size in example.shape]
    return [*dims, 2] if example.is_complex() else dims


def _is_empty(example: Any) -> bool:
    dims = _dims(example)
    return 0 in dims and None not in dims
