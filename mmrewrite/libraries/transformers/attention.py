"""Keep transformers' attention from asking about the length where the answer doesn't matter."""

from __future__ import annotations

import ast
from types import CodeType
from typing import Any

from mmrewrite.plugins import replaces
from mmrewrite.source import SourceError, compile_function, function_tree

_REORDERED: dict[CodeType, Any] = {}


@replaces("transformers.integrations.sdpa_attention.sdpa_attention_forward", uses="repeat_kv")
def length_is_asked_last(
    origin: Any,
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: Any = None,
    is_causal: Any = None,
    position_bias: Any = None,
    **kwargs: Any,
) -> Any:
    """`q_length > 1 and mask is None` becomes `mask is None and q_length > 1`.

    Asking first is a branch on a size, and each such branch costs a further capture.
    """
    reordered = None if isinstance(query.shape[2], int) else _reordered(origin)
    if reordered is None:
        return NotImplemented
    options = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal, **kwargs}
    return reordered(
        module, query, key, value, attention_mask, position_bias=position_bias, **options
    )


def _reordered(function: Any) -> Any:
    """Return one function for one code, so that what a capture converts in it stays converted."""
    if function.__code__ not in _REORDERED:
        _REORDERED[function.__code__] = _reorder(function)
    return _REORDERED[function.__code__]


def _reorder(function: Any) -> Any:
    try:
        tree = function_tree(function)
    except SourceError:
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
            first, *others = node.values
            if ast.unparse(first) in ("q_length > 1", "q_length == 1"):
                decided = ast.IfExp(first, ast.Constant(True), ast.Constant(False))
                node.values = [*others, ast.copy_location(decided, first)]
    return compile_function(ast.fix_missing_locations(tree), function)
