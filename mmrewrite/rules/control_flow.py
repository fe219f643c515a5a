"""Python's control flow as If and Loop, in the functions where a capture turns out to need that."""

from __future__ import annotations

import ast
from typing import Any

from mmrewrite.capture.control_flow.registry import CONTROL_FLOW
from mmrewrite.rules.operators.common import capture


@CONTROL_FLOW.register("data", ir="onnx")
@CONTROL_FLOW.register("data", ir="program")
def control_flow_on_data(tree: ast.FunctionDef, request: Any) -> None:
    """A capture stops where Python asks for a value that only the data can give."""
    _convert(tree, request)


@CONTROL_FLOW.register("sizes", ir="onnx")
def control_flow_on_sizes(tree: ast.FunctionDef, request: Any) -> None:
    """Where Python asks about a dynamic size, a capture keeps only the example's answer."""
    _convert(tree, request)


def _convert(tree: ast.FunctionDef, request: Any) -> None:
    from mmrewrite.capture.control_flow.syntax.statements import convert

    convert(tree, request)


@capture("torch.nn.modules.transformer._detect_is_causal_mask")
def causal_only_if_told(origin: Any, mask: Any, is_causal: Any = None, size: Any = None) -> bool:
    """Comparing the mask with the causal one only selects a kernel. The mask is applied anyway."""
    return is_causal is True
