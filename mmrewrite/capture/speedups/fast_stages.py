"""Skip work in torch's export stages whose result is already known, or is never read."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.export import ExportedProgram

from mmrewrite.errors import summarize
from mmrewrite.onnx.streaming import Streamed, can_stream
from mmrewrite.rewriters.interception import Make, note_skipped
from mmrewrite.runtime.signature import Signature
from mmrewrite.torch_compat.patches import TorchPatch

Function = Callable[..., Any]


def _decompositions(
    origin: Function, program: ExportedProgram, table: Any = None, **more: Any
) -> Any:
    """What can't be decomposed node by node is left to torch, which reports any error."""
    from mmrewrite.capture.speedups.decomposing import decompose

    if table and not more:
        with contextlib.suppress(Exception):
            return decompose(program, table)
    return origin(program, table, **more)


def _promotion_step(origin: Function, interpreter: Any, node: torch.fx.Node) -> Any:
    """Type promotion runs the whole graph again for values that its nodes already hold."""
    from torch.onnx._internal.fx.passes.type_promotion import get_type_promotion_rule

    if node.op != "call_function" or "val" not in node.meta:
        return origin(interpreter, node)
    if rule := get_type_promotion_rule(node, interpreter.type_promotion_table):
        with interpreter._set_current_node(node):
            interpreter._maybe_promote_node(node, rule)
    return node.meta["val"]


def _scaled_weights(origin: Function, rule: Any, weights: Any, scale: Any, attributes: Any) -> Any:
    """Folding batch norms would hold a second copy of all the convolutions' weights."""
    by_row = rule.op_type == "Conv" and scale.shape == weights.shape[:1]
    if not (by_row and can_stream(weights) and scale.dtype == weights.dtype):
        return origin(rule, weights, scale, attributes)
    return Streamed(weights, lambda rows: origin(rule, weights[rows], scale[rows], attributes))


def _torchlib_operators(origin: Function) -> Any:
    """Each translation's source would be parsed to find its domain, which torch doesn't read."""
    from onnxscript.function_libs.torch_lib import ops, registration  # noqa: F401  ops fills it

    return [
        SimpleNamespace(qualified_name=name, function=function, is_complex=is_complex)
        for name, entry in registration.default_registry.items()
        if not name.startswith("internal::")
        for is_complex, functions in ((False, entry.overloads), (True, entry.complex))
        for function in functions
    ]


def _repeats(module: str, name: str, *given: object) -> Function:
    """Make a stand-in with an empty cache on its first call, as its module uses private names."""

    @functools.cache
    def load() -> Function:
        stand_in: Function = getattr(importlib.import_module(f"{__package__}.{module}"), name)(
            *given
        )
        return stand_in

    return lambda *args, **kwargs: load()(*args, **kwargs)


def patches(signature: Signature) -> dict[TorchPatch, Make]:
    """Map each of these speed-ups to what makes its replacement from the original function."""
    speedups: dict[TorchPatch, Function] = {
        TorchPatch.DECOMPOSITION: _decompositions,
        TorchPatch.TYPE_PROMOTION: _promotion_step,
        TorchPatch.REPEATED_AXES: _repeats("repeated_calls", "AxisSymbols", signature),
        TorchPatch.REPEATED_CALLS: _repeats("repeated_calls", "TracedCalls"),
        TorchPatch.REPEATED_STACKS: _repeats("repeated_calls", "NodeStacks"),
        TorchPatch.REPEATED_TRANSLATIONS: _repeats("repeated_nodes", "Translations"),
        TorchPatch.REPEATED_INFERENCE: _repeats("repeated_nodes", "Inferences"),
        TorchPatch.FOLDED_WEIGHTS: _scaled_weights,
        TorchPatch.TORCHLIB: _torchlib_operators,
    }
    return {patch: functools.partial(_replacement, patch, run) for patch, run in speedups.items()}


def _replacement(patch: TorchPatch, speedup: Function, origin: Function) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return speedup(origin, *args, **kwargs)
        except ImportError as error:  # a private name that it uses has moved
            note_skipped(patch, summarize(error).rstrip("."))
            return origin(*args, **kwargs)

    return run
