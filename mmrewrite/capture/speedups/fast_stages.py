"""Skip work in torch's export stages whose result is already known, or is never read."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import proxy_tensor

from mmrewrite.capture.speedups.decomposing import run_decompositions
from mmrewrite.onnx.streaming import Streamed, can_stream
from mmrewrite.rewriters.interception import Make
from mmrewrite.torch_compat.fake_kernels import is_recording
from mmrewrite.torch_compat.patches import TorchPatch

Function = Callable[..., Any]


def _metadata(origin: Function, result: Any, include_contiguity: bool = False) -> Any:
    """Each node would be tested against three memory formats, for a field that is only printed."""
    return origin(result, False)


def _promotion_step(origin: Function, interpreter: Any, node: torch.fx.Node) -> Any:
    """Type promotion runs the whole graph again for values that its nodes already hold."""
    from torch.onnx._internal.fx.passes.type_promotion import get_type_promotion_rule

    if node.op != "call_function" or "val" not in node.meta:
        return origin(interpreter, node)
    if rule := get_type_promotion_rule(node, interpreter.type_promotion_table):
        with interpreter._set_current_node(node):
            interpreter._maybe_promote_node(node, rule)
    return node.meta["val"]


def _batch_norm(origin: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    """The shapes of a batch norm in eval mode, without tracing its dozen operations."""
    if len(args) == 8 and type(x) is FakeTensor and x.device.type == "cpu":
        mean, variance, training = args[2:5]
        fits = not training and x.ndim > 1 and mean is not None and mean.dtype == x.dtype
        if fits and _is_faking():
            return torch.empty_like(x), x.new_zeros((0,)), x.new_zeros((0,)), mean, variance
    return origin(x, *args, **kwargs)


def _layer_norm(origin: Function, *args: Any, **kwargs: Any) -> Any:
    """The shapes of a layer norm, likewise."""
    if len(args) != 5 or kwargs:
        return origin(*args, **kwargs)
    x, shape, weight, bias, _ = args
    axis, given = x.ndim - len(shape), [t for t in (x, weight, bias) if t is not None]
    is_plain = all(type(t) is FakeTensor and t.dtype == torch.float32 for t in given)
    is_static = all(type(size) is int for size in (*shape, *x.shape[axis:]))
    if is_plain and is_static and axis > 0 and list(x.shape[axis:]) == list(shape) and _is_faking():
        statistics = (*x.shape[:axis], *[1] * len(shape))
        return x.new_empty(x.shape), x.new_empty(statistics), x.new_empty(statistics)
    return origin(*args)


def _is_faking() -> bool:
    """Whether only the results' shapes are wanted, and no graph is being recorded."""
    return not proxy_tensor.get_proxy_mode() and not is_recording()


def _untraced(origin: Function, *args: Any, **kwargs: Any) -> Any:
    """Wrapping a tensor works out its storage's size, which would be traced and then dropped."""
    with proxy_tensor.disable_proxy_modes_tracing():
        return origin(*args, **kwargs)


def _rewrite(origin: Function, rule: Any, model: Any, graph: Any, node: Any, **options: Any) -> Any:
    """The optimizer sets up a match for every rule at every node. Most differ in the operator."""
    roots = rule._target_pattern.output_nodes
    wanted = roots[0].op_identifier() if len(roots) == 1 else None
    if wanted and wanted[1] != node.op_type and not any(options.values()):
        return None
    return origin(rule, model, graph, node, **options)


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


_SHORTCUTS: dict[TorchPatch, Function] = {
    TorchPatch.DECOMPOSITION: run_decompositions,
    TorchPatch.METADATA: _metadata,
    TorchPatch.TYPE_PROMOTION: _promotion_step,
    TorchPatch.BATCH_NORM: _batch_norm,
    TorchPatch.LAYER_NORM: _layer_norm,
    TorchPatch.FUNCTIONAL_TENSORS: _untraced,
    TorchPatch.REWRITE_MATCHING: _rewrite,
    TorchPatch.FOLDED_WEIGHTS: _scaled_weights,
    TorchPatch.TORCHLIB: _torchlib_operators,
}


def patches() -> dict[TorchPatch, Make]:
    """Map each of these speed-ups to what makes its replacement from the original function."""
    return {patch: functools.partial(functools.partial, f) for patch, f in _SHORTCUTS.items()}
