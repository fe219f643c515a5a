"""Bring the active rules into a user's own `torch.onnx.export` call."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from mmrewrite.core.activation import Activation, Lowering, plan_for
from mmrewrite.rewriters.interception import Function, apply_patch, suspended
from mmrewrite.rewriters.symbolics import SYMBOLICS_REGISTER
from mmrewrite.torch_compat.patches import TorchPatch

FIRST_DYNAMO_OPSET = 18

_lock = threading.RLock()
_extra: list[tuple[Activation, ExitStack]] = []  # what register_extra_symbolics put in force


def serve_onnx_export(activation: Activation) -> None:
    """Have `torch.onnx.export` apply the activation's rules, until that ends."""
    apply_patch(activation.undo, TorchPatch.ONNX_EXPORT, functools.partial(_with_rules, activation))


def _with_rules(activation: Activation, origin: Function) -> Function:
    def export(*args: Any, **kwargs: Any) -> Any:
        opset = kwargs.get("opset_version")
        if opset is not None and opset < FIRST_DYNAMO_OPSET:
            kwargs.setdefault("dynamo", False)
        is_program = isinstance(
            args[0] if args else kwargs.get("model"), torch.export.ExportedProgram
        )
        dynamo = kwargs.get("dynamo", True) or is_program
        with Lowering(activation, "dynamo" if dynamo else "torchscript", opset) as lowering:
            if dynamo:
                from mmrewrite.onnx.exporter import stage_wrappers

                for patch in (TorchPatch.ONNX_STAGES, TorchPatch.ONNX_OPTIMIZER):
                    apply_patch(lowering.undo, patch, stage_wrappers(lowering))
            return origin(*args, **kwargs)

    return export


def with_symbolics_registry(activation: Activation) -> Activation:
    """Add the symbolic registry to the plan, as a `Function`'s own symbolic needs no rule."""
    bindings = {SYMBOLICS_REGISTER: [], **activation.plan.bindings}
    ordered = dict(sorted(bindings.items(), key=lambda item: item[0].order))
    activation.plan = replace(activation.plan, bindings=ordered)
    return activation


def register_extra_symbolics(
    cfg: Any = None, backend: str | None = None, opset: int | None = None, **options: Any
) -> Callable[[], None]:
    """Put the symbolic rules in force for every later `torch.onnx.export` outside a context.

    They replace those of an earlier call. Returns a function that takes them away again.
    """
    env, plan = plan_for(cfg, backend, options.pop("ir", None) or "onnx")
    only: dict[Any, Any] = {SYMBOLICS_REGISTER: plan.bindings.get(SYMBOLICS_REGISTER, [])}
    activation = Activation(env, replace(plan, bindings=only), {"opset": opset, **options})
    _set_extra(activation)

    def undo() -> None:
        with _lock:
            if _extra and _extra[0][0] is activation:
                _set_extra(None)

    return undo


def _set_extra(activation: Activation | None) -> None:
    with _lock:
        if _extra:
            _extra.pop()[1].close()
        if activation is not None:
            _extra.append((activation, undo := ExitStack()))
            make = functools.partial(_in_own_scope, activation)
            apply_patch(undo, TorchPatch.ONNX_EXPORT, make, everywhere=True)


def _in_own_scope(activation: Activation, origin: Function) -> Function:
    return suspended()(_with_rules(activation, origin))


@contextlib.contextmanager
def set_aside_extra_symbolics() -> Iterator[None]:
    """Take the symbolics of `register_extra_symbolics` out of force for a block."""
    before = _extra[0][0] if _extra else None
    _set_extra(None)
    try:
        yield
    finally:
        _set_extra(before)
