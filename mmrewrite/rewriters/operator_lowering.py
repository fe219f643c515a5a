"""Offer each call of an operator to its rules, at capture, decomposition and translation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

from mmrewrite.core.activation import Activation
from mmrewrite.core.selection import Binding
from mmrewrite.errors import RuleError
from mmrewrite.onnx.builder import Builder, Value, full
from mmrewrite.onnx.builder.builder import dtype_of
from mmrewrite.rewriters.operator_call import OperatorCall, any_complex
from mmrewrite.torch_compat.fake_kernels import is_recording
from mmrewrite.torch_compat.operators import bind
from mmrewrite.torch_compat.overloads import KEEP, TRANSLATION, Translator


class Chain(Translator):
    """The rules for one overload, in the order in which they are asked."""

    def __init__(self, op: Any, bindings: Sequence[Binding], activation: Activation):
        self._op, self._bindings, self._activation = op, bindings, activation
        self._running: set[int] = set()  # inside a rule, its own operator goes to the next
        self.decomposes = any(b.rule.options["form"] == "decomposition" for b in bindings)
        self.has_shapes = any(binding.rule.options["shapes"] for binding in bindings)

    def takers(self, args: Any, kwargs: Any) -> Iterator[tuple[Binding, OperatorCall]]:
        """Yield each rule whose conditions a call meets, with the call as that rule sees it."""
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

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Decompose a call, keep it for a translation, or decline it."""
        for binding, call in self.takers(args, kwargs):
            if binding.rule.options["form"] == "translation":
                return KEEP
            result = self._run(binding, call)
            if result is not NotImplemented:
                if is_recording():
                    _fire(binding, call)
                return result
        return NotImplemented

    def translation_of(self, node: torch.fx.Node) -> Callable[..., Any] | None:
        for binding, call in self.takers(*map_arg((node.args, node.kwargs), _example)):
            if binding.rule.options["form"] == "translation":
                return _translation(node, binding, call)
        return None

    def shapes(self, /, *args: Any, **kwargs: Any) -> Any:
        """The operator's fake kernel: return tensors like its results, or NotImplemented."""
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


def _example(node: torch.fx.Node) -> Any:
    return node.meta.get("val")


def _fire(binding: Binding, call: OperatorCall) -> None:
    record = binding.record
    record.fire()
    record.notes = tuple(dict.fromkeys((*record.notes, *call.notes)))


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


def translate_by(node: torch.fx.Node, body: Callable[..., Any]) -> None:
    """Have one node translated as `body(*arguments)`. For use in a pass."""
    call = OperatorCall(node.target, (), {}, {})

    def translate(*args: Any, **kwargs: Any) -> Any:
        g = Builder(call, node)
        with g.adding_to(g.nodes):
            return _outputs(g, node, body(*_values(args, node.args)), repr(body))

    node.meta[TRANSLATION] = translate


def _outputs(g: Builder, node: torch.fx.Node, made: Any, rule: str) -> Any:
    """The exporter renames what it is given, so each output gets a node of its own."""
    made = list(made) if isinstance(made, (list, tuple)) else [made]
    if len(made) != len(g.results) or not all(isinstance(value, Value) for value in made):
        raise RuleError(f"The rule {rule} must return {len(g.results)} values, not {made!r}.")
    outputs = []
    for value, result in zip(made, g.results, strict=True):
        value = value.reshape() if value.ndim and not _dims(result) else value
        outputs.append(g.op("Identity", value.to(dtype_of(result))).onnx)
    return outputs if isinstance(node.meta.get("val"), (list, tuple)) else outputs[0]


def _values(translated: Any, original: Any) -> Any:
    """Pair the exporter's arguments with the node's own, which know their dtypes and shapes."""
    if isinstance(original, torch.fx.Node):
        example = original.meta.get("val")
        value = Value(translated, dtype_of(example), _dims(example))
        value.is_complex = any_complex([example])
        return value
    if isinstance(original, Mapping):
        return {key: _values(translated[key], item) for key, item in original.items()}
    if isinstance(original, (list, tuple)):
        return [_values(*pair) for pair in zip(translated, original, strict=True)]
    return original


def _dims(example: Any) -> list[int | None]:
    if not isinstance(example, torch.Tensor):
        return []
    dims: list[int | None] = [size if isinstance(size, int) else None for size in example.shape]
    return [*dims, 2] if example.is_complex() else dims


def _is_empty(example: Any) -> bool:
    dims = _dims(example)
    return 0 in dims and None not in dims
