"""Symbolic rules: say with `g.op` which nodes an operator or an `autograd.Function` becomes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mmrewrite.core.activation import Lowering
from mmrewrite.core.registry import Body, Registry, Target
from mmrewrite.core.rule import DEFAULT, Rule
from mmrewrite.core.selection import Binding
from mmrewrite.core.targets import LibraryAbsent, TargetMissing, find
from mmrewrite.errors import RuleError, did_you_mean
from mmrewrite.torch_compat.operators import operator_names, qualified_name
from mmrewrite.torch_compat.torch_function import is_operator

DESCRIPTORS = ("v", "i", "is", "f", "fs", "b", "s", "t", "none")


class Operator(NamedTuple):
    """An operator's qualified name, and its overloads."""

    name: str  # "aten::cummin"
    packet: Any


class SymbolicRegistry(Registry):
    """The rules that give an operator or an `autograd.Function` its ONNX nodes."""

    kind, order = "symbolic", 40

    def register_symbolic(
        self,
        func_name: object,
        backend: str = DEFAULT,
        is_pytorch: bool = False,
        arg_descriptors: Sequence[str] | None = None,
        **options: Any,
    ) -> Callable[[Body], Body]:
        """Declare the decorated function as the symbolic of `func_name`, for both ONNX exporters.

        `func_name` is an `autograd.Function` or its dotted name; with `is_pytorch`, the name of an
        aten operator; or any operator as `namespace::name`. The rule is called as
        `rule(symbolic_wrapper, g, *args)`. `arg_descriptors` says what each argument becomes:
        "v" a graph value, and "i", "is", "f", "fs", "b", "s" or "t" a Python constant.
        """
        if unknown := [item for item in arg_descriptors or () if item not in DESCRIPTORS]:
            raise RuleError(f"arg_descriptors has {unknown[0]!r}. Use {', '.join(DESCRIPTORS)}.")
        if is_pytorch and isinstance(func_name, str) and "::" not in func_name:
            func_name = f"aten::{func_name}"
        return self.declare(func_name, backend, arg_descriptors=arg_descriptors, **options)

    def resolve(self, rule: Rule, may_import: bool) -> Target:
        target = rule.target
        if isinstance(target, str) and "::" not in target:
            if "." not in target:
                raise TargetMissing("For an aten operator, pass is_pytorch=True.")
            target = find(target, may_import=may_import).value
        if isinstance(target, type) and issubclass(target, torch.autograd.Function):
            return Target(target, target)
        if not isinstance(target, str) and not is_operator(target):
            raise TargetMissing("It is neither an autograd.Function nor an operator.")
        operator = _operator(target if isinstance(target, str) else qualified_name(target))
        return Target(operator.name, operator)

    def lower(self, bindings: Sequence[Binding], lowering: Lowering) -> None:
        from mmrewrite.rewriters import symbolic_lowering

        if lowering.exporter == "torchscript":
            symbolic_lowering.for_torchscript(bindings, lowering)
        elif lowering.exporter == "dynamo":
            symbolic_lowering.for_dynamo(bindings, lowering)


def _operator(qualified: str) -> Operator:
    namespace, _, name = qualified.partition("::")
    namespace = namespace or "aten"
    packet = getattr(getattr(torch.ops, namespace), name, None)
    if is_operator(packet):
        return Operator(f"{namespace}::{name}", packet)
    if not (known := operator_names(namespace)):
        raise LibraryAbsent(f"No {namespace} operators are loaded; import their library first.")
    raise TargetMissing(f"{namespace} has no operator {name!r}.{did_you_mean(name, known)}")


SYMBOLICS_REGISTER = SymbolicRegistry()
