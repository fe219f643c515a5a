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
from mmrewrite.core.targets import TargetMissing, find
from mmrewrite.onnx.streaming import Streamed, can_stream
from mmrewrite.torch_compat.fake_kernels import is_recording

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


_SHORTCUTS: dict[str, Function] = {
    "torch.export.ExportedProgram.run_decompositions": run_decompositions,
    "torch.fx.passes.shape_prop._extract_tensor_metadata": _metadata,
    "torch.onnx._internal.fx.passes.type_promotion._TypePromotionInterpreter.run_node": (
        _promotion_step
    ),
    "torch._decomp.decompositions.native_batch_norm_helper": _batch_norm,
    "torch._refs.native_layer_norm": _layer_norm,
    "torch._subclasses.functional_tensor.FunctionalTensor.__new__": _untraced,
    "onnxscript.rewriter._rewrite_rule.RewriteRule.try_rewrite": _rewrite,
    "onnxscript.rewriter.rules.common._fuse_batchnorm._FuseBatchNormBase._scale_weights": (
        _scaled_weights
    ),
    "onnxscript._framework_apis.torch_2_5.get_torchlib_ops": _torchlib_operators,
}


def wrappers() -> dict[Function, Callable[[Function], Function]]:
    """Map each function to one that makes its replacement. One that has moved is left out."""
    found: dict[Function, Callable[[Function], Function]] = {}
    for name, shortcut in _SHORTCUTS.items():
        try:
            function = find(name).value
        except TargetMissing:
            continue
        found[getattr(function, "__func__", function)] = functools.partial(
            functools.partial, shortcut
        )
    return found
