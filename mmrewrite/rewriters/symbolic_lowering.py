"""Hand the symbolic rules to one export, by either ONNX exporter."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from mmrewrite.core.activation import Lowering
from mmrewrite.core.rule import Rule
from mmrewrite.core.selection import Binding
from mmrewrite.core.targets import TargetMissing, find
from mmrewrite.errors import RuleError
from mmrewrite.onnx import exporter as onnx_exporter
from mmrewrite.onnx import opaque_call
from mmrewrite.onnx.graph_context import GraphContext, as_given
from mmrewrite.rewriters.functions import Rewriter
from mmrewrite.rewriters.interception import Function, apply_patch, suspended
from mmrewrite.rewriters.symbolics import Operator
from mmrewrite.torch_compat import torchscript_exporter
from mmrewrite.torch_compat.operators import bind, functional_overloads, split_arguments
from mmrewrite.torch_compat.patches import TorchPatch


def _symbolic(binding: Binding, lowering: Lowering, origin: Function | None) -> Function:
    """Return the rule as the `symbolic(g, *args)` that an exporter calls."""
    wrapper = Rewriter(binding.rule, lowering.activation, origin)
    descriptors = binding.rule.options["arg_descriptors"]

    def symbolic(g: Any, *args: Any, **kwargs: Any) -> Any:
        binding.record.fire()
        if descriptors and lowering.exporter == "torchscript":
            args = tuple(torchscript_exporter.parse_arguments(args, descriptors))
        with suspended():
            return binding.rule.body(wrapper, g, *args, **kwargs)

    return symbolic


def for_torchscript(bindings: Sequence[Binding], lowering: Lowering) -> None:
    """Have the TorchScript exporter use the rules' symbolics, until the lowering ends."""
    makers: dict[str, Any] = {}
    for binding in bindings:
        if isinstance(binding.target, Operator):
            makers[binding.target.name] = functools.partial(_symbolic, binding, lowering)
        else:
            make = functools.partial(_function_symbolic, binding, lowering)
            apply_patch(lowering.undo, TorchPatch.FUNCTION_SYMBOLICS, make, on=binding.target)
    lookup = functools.partial(torchscript_exporter.with_symbolics, makers)
    apply_patch(lowering.undo, TorchPatch.OPERATOR_SYMBOLICS, lookup)


def _function_symbolic(binding: Binding, lowering: Lowering, origin: Function) -> Function:
    own = getattr(binding.target, "symbolic", None)
    if not inspect.ismethod(own):
        return _symbolic(binding, lowering, own and origin)
    symbolic = _symbolic(binding, lowering, functools.partial(origin, binding.target))
    return lambda kind, *args, **kwargs: symbolic(*args, **kwargs)  # it stays a classmethod


def for_dynamo(bindings: Sequence[Binding], lowering: Lowering) -> None:
    """Add the rules' symbolics to the lowering, as translations."""
    ruled = {}
    for binding in bindings:
        if isinstance(binding.target, Operator):
            for overload in functional_overloads(binding.target.packet):
                lowering.translations[overload] = _translation(binding, lowering, overload)
        else:
            ruled[binding.target] = binding
    _carry_autograd_functions(ruled, lowering)


def _translation(binding: Binding, lowering: Lowering, overload: torch._ops.OpOverload) -> Function:
    def origin(g: GraphContext, *values: Any) -> Any:
        stock = onnx_exporter.stock_translation(overload, lowering.opset)
        if stock is None:
            raise RuleError(
                f"{binding.rule} calls origin_func, but torch can't translate {overload}."
            )
        args, kwargs = split_arguments(overload, as_given(values))
        result = stock(*args, **kwargs)
        return tuple(map(g.value, result)) if isinstance(result, Sequence) else g.value(result)

    symbolic = _symbolic(binding, lowering, origin)

    def translate(*args: Any, **kwargs: Any) -> Any:
        g, values = GraphContext(binding.rule.name), bind(overload, args, kwargs).values()
        kinds = binding.rule.options["arg_descriptors"] or "v" * len(values)
        parsed = [_parse(g, value, kind) for value, kind in zip(values, kinds, strict=False)]
        return g.results(symbolic(g, *parsed))

    return translate


def _parse(g: GraphContext, value: Any, kind: str) -> Any:
    if kind == "v" or value is None:
        return g.value(value)
    casts: dict[str, Any] = {"i": int, "f": float, "b": bool, "s": str, "t": torch.as_tensor}
    try:
        if kind in ("is", "fs"):
            return [casts[kind[0]](item) for item in value]
        return casts[kind](value) if kind in casts else None
    except (TypeError, RuntimeError):
        raise RuleError(
            f"An argument described as {kind!r} is only known at run time. Describe it as 'v'."
        ) from None


def _carry_autograd_functions(ruled: dict[type, Binding], lowering: Lowering) -> None:
    """Keep each `autograd.Function` that has a symbolic whole; `torch.export` would inline it."""
    calls: dict[int, opaque_call.Call] = {}

    def carry(function: Any, binding: Binding | None, origin: Function) -> Function:
        own = getattr(function, "symbolic", None)
        symbolic = _symbolic(binding, lowering, own) if binding else own
        name = binding.rule.name if binding else f"{function.__name__}.symbolic"
        translate = functools.partial(_translate_call, name, symbolic)
        skipped = 1 if function.setup_context is torch.autograd.Function.setup_context else 0

        def forward(*args: Any, **kwargs: Any) -> Any:
            if kwargs or not opaque_call.is_traced(args):
                return origin(*args, **kwargs)
            result, call = opaque_call.emit(suspended()(function.apply), args[skipped:], translate)
            calls[call.number] = call
            return result

        return forward

    def translate_opaque(tensors: Sequence[Any], number: int) -> Any:
        return calls[number].translate(calls[number], tensors)

    selected = lowering.activation.plan.bindings.values()
    replaced = {symbolic_replaced_by(each.rule) for some in selected for each in some}
    for function in _subclasses(torch.autograd.Function):
        binding = next((ruled[base] for base in function.__mro__ if base in ruled), None)
        has_own = hasattr(function, "symbolic") and function not in replaced
        if binding or has_own:  # forward, as callers hold `apply` bound
            make = functools.partial(carry, function, binding)
            apply_patch(lowering.undo, TorchPatch.OPAQUE_FUNCTIONS, make, on=function)
    lowering.translations[opaque_call.OPERATOR] = translate_opaque


def symbolic_replaced_by(rule: Rule) -> type | None:
    """Return the class with a symbolic whose `forward` this capture rule replaces, if any."""
    if rule.options.get("form") == "capture" and rule.label.endswith(".forward"):
        with contextlib.suppress(TargetMissing):
            owner = find(rule.label, may_import=False).owner
            return owner if hasattr(owner, "symbolic") else None
    return None


def _subclasses(kind: Any) -> set[Any]:
    return {found for child in kind.__subclasses__() for found in (child, *_subclasses(child))}


def _translate_call(
    name: str, symbolic: Any, call: opaque_call.Call, tensors: Sequence[Any]
) -> Any:
    g = GraphContext(name)
    results = g.results(symbolic(g, *call.arguments([g.value(tensor) for tensor in tensors])))
    results = results if isinstance(results, list) else [results]
    if len(results) != len(call.results):
        raise RuleError(
            f"The symbolic {name} returns {len(results)} values, and its function returns "
            f"{len(call.results)} tensors. Pass outputs={len(call.results)} to g.op."
        )
    return results
