"""onnxscript's optimizer, without the steps that change a model's results."""

from __future__ import annotations

import threading
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript.optimizer import _constant_folding
from onnxscript.rewriter import RewritePass

from mmrewrite.onnx.optimizer_rules import RULES

_lock = threading.Lock()  # a rule keeps the match under way in its own attributes


class _FoldConstants(_constant_folding.FoldConstantsPass):  # type: ignore[misc]
    """The folder follows lists of sizes through the graph. Stop it where a value is not one."""

    def process_node(self, node: ir.Node, is_function: bool) -> Any:
        if _widens_integer_weight(node):
            return None
        replacement = super().process_node(node, is_function)
        known = self._state.symbolic_value_map
        for value in node.outputs:
            if isinstance(known.get(value), ir.Shape) and not self._makes_sizes(node):
                del known[value]
        return replacement

    def _makes_sizes(self, node: ir.Node) -> bool:
        """It would index a matrix as a list, and drop the `Abs` of a sum that may be negative."""
        if node.op_type == "Reshape":
            shape = node.outputs[0].shape
            return shape is not None and len(shape) <= 1
        if node.op_type == "Add":
            terms = [self._state.get_shape_value(value)[0] for value in node.inputs]
            return not any(isinstance(term, int) and term < 0 for term in terms)
        return True


def _widens_integer_weight(node: ir.Node) -> bool:
    """Folded, the cast of a quantized matrix would store it in float."""
    stored = node.inputs[0].const_value if node.op_type == "Cast" and node.inputs[0] else None
    if stored is None or stored.dtype != ir.DataType.INT8 or stored.shape.rank() < 2:
        return False
    return ir.DataType(node.attributes.get_int("to", 0)).itemsize > 1


def optimize(model: ir.Model) -> None:
    """Fold constants, simplify and deduplicate in place, in the order of onnxscript's own."""
    folding = _FoldConstants(
        shape_inference=True,
        input_size_limit=_constant_folding.DEFAULT_CONSTANT_FOLD_INPUT_SIZE_LIMIT,
        output_size_limit=_constant_folding.DEFAULT_CONSTANT_FOLD_OUTPUT_SIZE_LIMIT,
    )
    simplifying = [
        folding,
        RewritePass(RULES),
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedFunctionsPass(),
        common.RemoveUnusedOpsetsPass(),
    ]
    passes = ir.passes.Sequential(
        common.InlinePass(),
        ir.passes.PassManager(simplifying, steps=2, early_stop=True),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.LiftSubgraphInitializersToMainGraphPass(),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    )
    with _lock:
        passes(model)
