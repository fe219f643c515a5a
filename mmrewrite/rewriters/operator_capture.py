"""Replace the functions that `torch.export` can't trace, for as long as it is tracing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from mmrewrite.core.activation import Lowering
from mmrewrite.core.selection import Binding
from mmrewrite.core.targets import TargetMissing
from mmrewrite.rewriters.interception import TABLE, Function, Once, apply_patch, redirect
from mmrewrite.rewriters.sites import site_of
from mmrewrite.torch_compat.patches import TorchPatch

EXPORT = "torch.export.export"  # a rule for this one prepares the model, or tries again


def intercept_during_capture(bindings: Sequence[Binding], lowering: Lowering) -> None:
    """Apply capture rules inside each non-strict `torch.export.export` of this lowering."""

    def around(origin: Function) -> Function:
        def export(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("strict"):  # Dynamo has its own way with these functions
                return origin(*args, **kwargs)
            with ExitStack() as undo:
                taken = set(TABLE.get())  # by function rules; ours are asked one after another
                for binding in bindings:
                    _intercept(binding, undo, taken)
                run = origin
                for binding in bindings:
                    if binding.rule.target == EXPORT:
                        run = functools.partial(binding.rule.body, run, binding.record)
                return run(*args, **kwargs)

        return export

    if bindings:
        apply_patch(lowering.undo, TorchPatch.CAPTURE_RULES, around)


def _intercept(binding: Binding, undo: ExitStack, taken: set[Any]) -> None:
    for name in str(binding.rule.target).split():
        if name == EXPORT:
            continue
        try:
            site = site_of(name, may_import=False)
        except TargetMissing as error:
            binding.record.set_aside("missing", str(error))
            continue
        if site.key not in taken:
            redirect(undo, site, functools.partial(_bind, binding))
        elif binding.record.status == "idle":
            binding.record.set_aside("shadowed", f"another rule rewrites {name}")


def _bind(binding: Binding, origin: Function) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            result = binding.rule.body(origin, *args, **kwargs)
            if result is not NotImplemented:
                binding.record.fire()
                return result
        return origin(*args, **kwargs)

    return Once(run, origin)
