"""Replace a pattern in an ONNX model, with onnxscript's rewriter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, TopologicalSortPass
from onnxscript.rewriter import RewriteRule


def replace_in_model(
    model: ir.Model, pattern: Callable[..., Any], replacement: Callable[..., Any]
) -> int:
    """Replace each match in place, with `Add` and `Mul` operands in either order. Count them."""
    count = RewriteRule(pattern, replacement).apply_to_model(model, commute=True)
    if count:
        TopologicalSortPass()(model)  # a pattern with several outputs may be put in too early
        RemoveUnusedNodesPass()(model)
    return int(count)
