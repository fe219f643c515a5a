"""Offer each call of an operator to its rules, at capture, decomposition and translation."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from mmrewrite.core.activation import Kernels, Lowering
from mmrewrite.core.rule import Rule
from mmrewrite.core.selection import Binding
from mmrewrite.errors import RuleError
from mmrewrite.onnx.builder import Builder, Value, full
from mmrewrite.onnx.builder.builder import dtype_of
from mmrewrite.onnx.interpreter.recording import Graph, Recorder
from mmrewrite.onnx.interpreter.running import Interpreter
from mmrewrite.rewriters.operator_call import OperatorCall, any_complex
from mmrewrite.torch_compat.decomposing import on_the_side, scan_operator, without_tracing
from mmrewrite.torch_compat.fake_kernels import is_recording
from mmrewrite.torch_compat.layouts import as_complex, laid_out
from mmrewrite.torch_compat.operators import bind
from mmrewrite.torch_compat.overloads import KEEP, TRANSLATION, Translator


class Chain(Translator):
    """The rules for one overload, in the order in which they are asked."""

    def __init__(self, op: Any, bindings: Sequence[Binding], lowering: Lowering):
        self._op, self._bindings, self._lowering = op, bindings, lowering
        self._activation = lowering.activation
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
        with self._inside(binding):
            return call.run(binding.rule.body, [call])

    @contextlib.contextmanager
    def _inside(self, binding: Binding) -> Iterator[None]:
        self._running.add(id(binding))
        try:
            yield
        finally:
            self._running.discard(id(binding))


class Fallbacks(Chain):
    """The rules for an overload that a runtime lacks. A translation runs as a decomposition."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for binding, call in self.takers(args, kwargs):
            with on_the_side(tree_leaves((args, kwargs))):
                like = self._op(*args, **kwargs)
            try:
                result = self._compute(binding, call, like)
            except (NotImplementedError, GuardOnDataDependentSymNode):
                continue
            if result is not NotImplemented:
                _fire(binding, call)
                if not isinstance(like, (list, tuple)):
                    return laid_out(result, like)
                made = map(laid_out, result, like)
                return list(made) if isinstance(like, list) else tuple(made)
        return NotImplemented

    def _compute(self, binding: Binding, call: OperatorCall, like: Any) -> Any:
        if binding.rule.options["form"] == "decomposition":
            return self._run(binding, call)
        assert self._lowering.kernels is not None
        is_many = isinstance(like, (list, tuple))
        with self._inside(binding):
            made = _interpreted(
                binding.rule, call, like if is_many else [like], self._lowering.kernels
            )
        return made if is_many else made[0]


def _interpreted(
    rule: Rule, call: OperatorCall, likes: Sequence[Any], kernels: Kernels
) -> list[torch.Tensor]:
    """Compute a call by its translation. `likes` are its results without values."""
    if all(map(_is_empty, likes)):
        pairs = (
            torch.zeros([n or 0 for n in _dims(x)], dtype=dtype_of(x), device=x.device)
            for x in likes
        )
        return list(map(_as_like, pairs, likes))
    g, inputs, given = Recorder(call, likes), [], []

    def as_value(x: Any) -> Value:
        inputs.append(_value(object(), x))
        given.append(torch.view_as_real(x) if any_complex([x]) else x)
        return inputs[-1]

    arguments = tree_map_only((torch.Tensor, torch.SymInt), as_value, call.arguments)
    with without_tracing(), g.adding_to(g.nodes):
        outputs = _results(g, call.run(rule.body, [g], arguments), str(rule))
    has_float64 = kernels.has_float64 or any(x.dtype is torch.float64 for x in (*inputs, *outputs))
    interpreter = Interpreter(likes[0].device, kernels.has(scan_operator()), has_float64)
    interpreter.run(Graph(inputs, outputs, g.nodes), given)
    return list(map(_as_like, map(interpreter.tensor, outputs), likes))


def _as_like(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return as_complex(x) if like.is_complex() else x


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
    outputs = [g.op("Identity", value).onnx for value in _results(g, made, rule)]
    return outputs if isinstance(node.meta.get("val"), (list, tuple)) else outputs[0]


def _results(g: Builder, made: Any, rule: str) -> list[Value]:
    """Return what a translation made, in the dtypes of the operator's results."""
    made = list(made) if isinstance(made, (list, tuple)) else [made]
    if len(made) != len(g.results) or not all(isinstance(value, Value) for value in made):
        raise RuleError(f"The rule {rule} must return {len(g.results)} values, not {made!r}.")
    outputs = []
    for value, result in zip(made, g.results, strict=True):
        value = value.reshape() if value.ndim and not _dims(result) else value
        outputs.append(value.to(dtype_of(result)))
    return outputs


def _values(translated: Any, original: Any) -> Any:
    """Pair the exporter's arguments with the node's own, which know their dtypes and shapes."""
    if isinstance(original, torch.fx.Node):
        return _value(translated, original.meta.get("val"))
    if isinstance(original, Mapping):
        return {key: _values(translated[key], item) for key, item in original.items()}
    if isinstance(original, (list, tuple)):
        return [_values(*pair) for pair in zip(translated, original, strict=True)]
    return original


def _value(translated: Any, example: Any) -> Value:
    value = Value(translated, dtype_of(example), _dims(example))
    value.is_complex = any_complex([example])
    return value


def _dims(example: Any) -> list[int | None]:
    if not isinstance(example, torch.Tensor):
        return []
    dims: list[int | None] = [size if isinstance(size, int) else None for size in example.shape]
    return [*dims, 2] if example.is_complex() else dims


def _is_empty(example: Any) -> bool:
    dims = _dims(example)
    return 0 in dims and None not in dims
