"""Rules for PyTorch's operators, whichever way a model spells them.

A decomposition is written in torch and a translation in ONNX. Either may decline a call, which
then goes to the next rule for that operator, and in the end to PyTorch's own exporter.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch._ops import OpOverload

from mmrewrite.core.activation import Lowering
from mmrewrite.core.plugins import Tier
from mmrewrite.core.registry import Body, Registry, Target
from mmrewrite.core.rule import Rule
from mmrewrite.core.selection import Binding, tier_of
from mmrewrite.core.targets import TargetMissing
from mmrewrite.core.threads import one_at_a_time
from mmrewrite.errors import RuleError, did_you_mean
from mmrewrite.rewriters.interception import apply_patch
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rewriters.operator_capture import intercept_during_capture
from mmrewrite.rewriters.operator_lowering import Chain, Fallbacks
from mmrewrite.torch_compat.fake_kernels import (
    counting_from_zero,
    with_fake_composite,
    with_fake_kernels,
)
from mmrewrite.torch_compat.operators import COMPOSITE
from mmrewrite.torch_compat.overloads import overload_names, overloads_of, split_name
from mmrewrite.torch_compat.patches import TorchPatch

Condition = Callable[[OperatorCall], object]
Numbers = Literal["real", "complex", "both"]

_LINALG_CHECK = torch.ops.aten._linalg_check_errors.default


class OperatorRegistry(Registry):
    """The rules that decompose an operator, or translate it to ONNX."""

    kind = "operator"
    order = 50

    def register_decomposition(
        self,
        operator: object,
        backend: str = "default",
        *,
        when: Condition | None = None,
        numbers: Numbers = "both",
        shapes: Callable[..., Any] | bool = False,
        fallback: bool = False,
        **options: Any,
    ) -> Callable[[Body], Body]:
        """Declare `rule(call, *arguments)`, which computes the operator from others, in torch.

        `operator` is an operator, an overload, or names such as "cummax aten::sort.stable".
        The rule takes the calls for which `when(call)` holds and it doesn't return NotImplemented.
        With `shapes=True` it also gives the results' shapes while the model is captured.
        With `fallback=True` it serves ONNX, and of other backends only those that lack the kernel.
        """
        options["fallback"] = fallback
        return self._declare(operator, backend, "decomposition", when, numbers, shapes, options)

    def register_translation(
        self,
        operator: object,
        backend: str = "default",
        *,
        when: Condition | None = None,
        numbers: Numbers = "real",
        shapes: Callable[..., Any] | None = None,
        fallback: bool = False,
        **options: Any,
    ) -> Callable[[Body], Body]:
        """Declare `rule(g, *arguments)`, which writes the operator in ONNX.

        The rule takes the calls for which `when(call)` holds. `shapes(*arguments)` returns empty
        tensors like the results, for an operator that PyTorch can't trace at dynamic sizes.
        With `fallback=True` it also runs as a decomposition, where a backend lacks the kernel.
        """
        options["fallback"] = fallback
        return self._declare(operator, backend, "translation", when, numbers, shapes, options)

    def register_capture(self, func_name: str, **options: Any) -> Callable[[Body], Body]:
        """Declare `rule(origin, *args, **kwargs)` for a function that `torch.export` can't trace.

        Unlike a function rule, it is in force only while an export traces, so it costs a context
        nothing, and it declines with NotImplemented. It is for built-in rules, and not public.
        """
        return self.declare(func_name, form="capture", **options)

    def _declare(
        self,
        operator: object,
        backend: str,
        form: str,
        when: Condition | None,
        numbers: str,
        shapes: object,
        options: dict[str, Any],
    ) -> Callable[[Body], Body]:
        if when is not None and not callable(when):
            raise RuleError(f"when must be a function of the call, not {when!r}.")
        if numbers not in ("real", "complex", "both"):
            raise RuleError(f"numbers must be 'real', 'complex' or 'both', not {numbers!r}.")
        if shapes and not callable(shapes) and form == "translation":
            raise RuleError(f"shapes must be a function of the arguments, not {shapes!r}.")
        if isinstance(operator, str):
            operator = " ".join(operator.split())
        return self.declare(
            operator, backend, form=form, when=when, numbers=numbers, shapes=shapes, **options
        )

    def resolve(self, rule: Rule, may_import: bool) -> Target:
        # Built-in rules take different calls of an operator, so they never compete.
        if not may_import or rule.options["form"] == "capture":
            return Target(id(rule), None)
        names = rule.target.split() if isinstance(rule.target, str) else [rule.target]
        found = frozenset(op for name in names or [""] for op in _find(name))
        return Target((found, rule.options["numbers"], rule.options["when"]), None)

    def lower(self, bindings: Sequence[Binding], lowering: Lowering) -> None:
        if lowering.exporter == "torchscript":
            return
        captures = [b for b in bindings if b.rule.options["form"] == "capture"]
        intercept_during_capture(captures, lowering)
        is_onnx = lowering.exporter == "dynamo"
        forms = ("decomposition", "translation") if is_onnx else ("decomposition",)
        rules = [b for b in bindings if b.rule.options["form"] in forms]
        spare = []
        if not (is_onnx and lowering.activation.env.ir == "onnx"):
            spare = [b for b in bindings if b.rule.options.get("fallback")]
            rules = [b for b in rules if not b.rule.options["fallback"]]
        chains, fallbacks = _chains(rules, lowering), _fallbacks(spare, lowering)
        lowering.decompositions.update(chains)
        lowering.fallbacks.update(fallbacks)
        lowering.undo.enter_context(one_at_a_time())
        has = lowering.kernels.has if lowering.kernels else None
        lacking = {op: c for op, c in fallbacks.items() if c.has_shapes and has and not has(op)}
        kernels = {op: c.shapes for op, c in (lacking | chains).items() if c.has_shapes}
        _use_fake_kernels(kernels, lowering.undo)
        if _LINALG_CHECK in (chains if is_onnx else fallbacks):
            apply_patch(lowering.undo, TorchPatch.LINALG_CHECKS, _sparing_linalg_checks)


def _use_fake_kernels(kernels: dict[OpOverload, Callable[..., Any]], undo: ExitStack) -> None:
    apply_patch(undo, TorchPatch.FAKE_KERNELS, functools.partial(with_fake_kernels, kernels))
    apply_patch(undo, TorchPatch.SMALL_COUNTS, counting_from_zero)
    for op, kernel in kernels.items():
        if op.has_kernel_for_dispatch_key(COMPOSITE):
            make = functools.partial(with_fake_composite, kernel)
            apply_patch(undo, TorchPatch.COMPOSITE_FAKE_KERNELS, make, on=op)


def _sparing_linalg_checks(has_effects: Callable[[object], bool]) -> Callable[[object], bool]:
    """torch wraps an operator that has a side effect, after which no decomposition can drop it."""
    return lambda op: op is not _LINALG_CHECK and has_effects(op)


def _find(target: object) -> tuple[Any, ...]:
    if found := overloads_of(target):
        return found
    if not isinstance(target, str):
        raise TargetMissing(f"{target!r} is not an operator, such as torch.ops.aten.cummax.")
    namespace, name, overload = split_name(target)
    wanted = f"{name}.{overload}" if overload else name
    hint = did_you_mean(wanted, overload_names(namespace) - {wanted})
    raise TargetMissing(f"{namespace} has no operator {wanted!r} that returns a new tensor.{hint}")


@functools.cache
def _built_in_overloads(names: str) -> tuple[Any, ...]:
    return tuple(op for name in names.split() for op in overloads_of(name))


def overloads_of_rule(rule: Rule) -> tuple[Any, ...]:
    """Return the overloads that an operator rule targets."""
    if not isinstance(rule.target, str):
        return overloads_of(rule.target)
    if "::" in rule.target or tier_of(rule) is not Tier.BUILTIN:  # a library may yet define it
        return _built_in_overloads.__wrapped__(rule.target)
    return _built_in_overloads(rule.target)


def _precedence(binding: Binding) -> tuple[int, bool, bool]:
    rule = binding.rule
    return -tier_of(rule), rule.backend == "default", rule.options["when"] is None


def _chains(bindings: Sequence[Binding], lowering: Lowering) -> dict[Any, Chain]:
    taken = {*lowering.translations, *lowering.decompositions}
    return {op: Chain(op, found, lowering) for op, found in _rivals(bindings, taken).items()}


def _fallbacks(bindings: Sequence[Binding], lowering: Lowering) -> dict[Any, Chain]:
    if lowering.kernels is None:
        for binding in bindings:
            binding.record.set_aside("skipped", "it is for a backend that lacks the kernel")
        return {}
    return {op: Fallbacks(op, found, lowering) for op, found in _rivals(bindings, ()).items()}


def _rivals(bindings: Sequence[Binding], taken: Container[Any]) -> dict[Any, list[Binding]]:
    """List for each overload the rules that may take its calls, in the order of asking."""
    rivals: dict[Any, list[Binding]] = defaultdict(list)
    for binding in sorted(bindings, key=_precedence):
        rule, _, record = binding
        for op in overloads_of_rule(rule):
            if op in taken:
                _shadow(record, f"a symbolic rule lowers {op}")
                continue
            if rivals[op] and tier_of(rivals[op][0].rule) > tier_of(rule):
                _shadow(record, f"{rivals[op][0].rule.name} is asked first for {op}")
            rivals[op].append(binding)
    return rivals


def _shadow(record: Any, reason: str) -> None:
    if record.status == "idle":
        record.set_aside("shadowed", reason)


OPERATOR_REWRITERS = OperatorRegistry()
