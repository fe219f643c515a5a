"""The rewrite rules of onnxscript that are known to keep a model's results, with their conditions.

A rule that is not listed doesn't run, so that a new one is read before it is trusted. Left out:

- padding into `ConvInteger`, which pads with its zero point and not with zero;
- `auto_pad` into `pads`, which forgets dilations;
- `Flatten` into `Reshape`, whose `[0, -1]` fails on an empty batch;
- two slices into a `Split`, which cuts an odd length at the other side of the middle;
- `Cast` into `ConstantOfShape`, which raises on a number that the cast wraps around;
- the fusions of opset 23, which overlook broadcasting, and move a causal mask's diagonal.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import MatchResult, RewriteRule, pattern
from onnxscript.rewriter.rules import common

Condition = Callable[[MatchResult], bool]


class _Guarded(RewriteRule):  # type: ignore[misc]
    """A copy of `rule` that matches constants exactly, and only where `condition` holds."""

    def __init__(self, rule: RewriteRule, condition: Condition):
        self.__dict__.update(vars(rule))
        self._also = condition
        self._root = rule._target_pattern.output_node.op

    def match(self, *args: Any, **kwargs: Any) -> MatchResult | None:
        found = super().match(*args, **kwargs)
        return found if found and _has_exact_constants(found) and self._also(found) else None

    def try_rewrite(self, model: ir.Model, graph: Any, node: ir.Node, **options: Any) -> Any:
        """Rules name a new initializer after their input, which displaces another of that name."""
        if not self._root.matches(node.op_type):  # the whole matcher takes far longer
            return None
        change = super().try_rewrite(model, graph, node, **options)
        taken = getattr(graph, "initializers", {})
        for value in change.new_initializers if change else ():
            while value.name in taken and not _dies_with(taken[value.name], change.match):
                value.name += "_"
        return change


def _dies_with(value: ir.Value, match: MatchResult) -> bool:
    return not value.is_graph_output() and set(value.consumers()) <= set(match.nodes)


def _has_exact_constants(match: MatchResult) -> bool:
    """The matcher takes 1e-8 for 0, and 0.999999 for 1."""
    return all(
        value.const_value.numpy().tolist() == wanted.value
        for wanted, value in match.value_bindings.items()
        if isinstance(wanted, pattern.Constant)
    )


def _always(match: MatchResult) -> bool:
    return True


def _has_ordered_bounds(match: MatchResult) -> bool:
    """Two clamps are one only if their ranges overlap, and no bound adds an axis."""
    lows, highs = [-math.inf], [math.inf]
    for node in match.nodes:
        if node.op_type == "Relu":
            lows.append(0)
        for index, value in enumerate(node.inputs[1:]):
            if value is None:
                continue
            if (bound := value.const_value.numpy()).ndim:
                return False
            is_low = node.op_type == "Max" or (node.op_type == "Clip" and index == 0)
            (lows if is_low else highs).append(bound.item())
    return all(low <= high for low in lows for high in highs)


def _keeps_matrices(match: MatchResult) -> bool:
    """The reshapes around a product may only regroup its batch, or its rows against one matrix."""
    product = next(node for node in match.nodes if node.op_type == "MatMul")
    values = [match.bindings["input_a"], match.bindings["input_b"], *product.inputs]
    if any(value.shape is None or len(value.shape) < 2 for value in values):
        return False
    a, b, new_a, new_b = (tuple(value.shape) for value in values)
    if len(b) == 2:
        return b == new_b
    same_batch = a[:-2] == b[:-2] and new_a[:-2] == new_b[:-2]
    return same_batch and (a[-2:], b[-2:]) == (new_a[-2:], new_b[-2:])


def _is_not_empty(match: MatchResult) -> bool:
    """A size of -1 can't be worked out beside a size of 0."""
    return 0 not in list(match.outputs[0].shape)


def _overwrites(match: MatchResult) -> bool:
    return bool(match.nodes[0].attributes.get_string("reduction", "none") == "none")


def _uses_running_statistics(match: MatchResult) -> bool:
    return not match.nodes[0].attributes.get_int("training_mode", 0)


_CONDITIONS: list[tuple[RewriteRule, Condition]] = [
    *((rule, _always) for rule in common.mul_by_1_rule.commute()),
    *((rule, _always) for rule in common.add_0_rule.commute()),
    (common.sub_0_rule, _always),
    (common.div_by_1_rule, _always),
    (common.two_reshapes_matmul_reshape_rule, _keeps_matrices),
    (common.one_reshape_matmul_reshape_rule, _keeps_matrices),
    (common.collapse_slice_rule, _always),
    (common.collapse_slice2_rule, _always),
    (common.materialize_reshape_shape_rule, _is_not_empty),
    (common.min_min_rule, _always),
    (common.max_max_rule, _always),
    (common.min_max_rule, _has_ordered_bounds),
    (common.max_min_rule, _has_ordered_bounds),
    (common.successive_clip_relu_rule, _has_ordered_bounds),
    (common.successive_relu_clip_rule, _has_ordered_bounds),
    (common.successive_relu_rule, _always),
    (common.successive_clip_rule, _has_ordered_bounds),
    (common.cast_cast_rule, _always),
    (common.no_op_cast_rule, _always),
    (common.no_op_expand_rule, _always),
    (common.reshape_reshape_rule, _always),
    (common.no_op_transpose_rule, _always),
    (common.transpose_transpose_rule, _always),
    (common.unsqueeze_unsqueeze_rule, _always),
    (common.squeeze_reshape_1d_rule, _always),
    (common.no_op_dynamic_scatter_nd_rule, _always),
    (common.no_op_static_scatter_nd_rule, _overwrites),
    (common.fuse_pad_into_conv_rule, _always),
    (common.fuse_batchnorm_into_conv_rule, _uses_running_statistics),
    (common.fuse_batchnorm_into_conv_transpose_rule, _uses_running_statistics),
    (common.fuse_batchnorm_into_gemm_rule, _uses_running_statistics),
    (common.remove_optional_bias_from_conv_rule, _always),
    (common.remove_optional_bias_from_conv_transpose_rule, _always),
    (common.remove_optional_bias_from_qlinear_conv_rule, _always),
    (common.remove_optional_bias_from_gemm_rule, _always),
]

RULES = [_Guarded(rule, condition) for rule, condition in _CONDITIONS]
