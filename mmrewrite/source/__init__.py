"""Syntax-tree rules: parse a function, edit it, and compile it beside the original."""

from mmrewrite.source.functions import (
    compile_function,
    function_tree,
    original_location,
    source_diff,
)
from mmrewrite.source.parsing import SourceError, class_tree, innermost
from mmrewrite.source.registry import SOURCE_REWRITERS

__all__ = [
    "SOURCE_REWRITERS",
    "SourceError",
    "class_tree",
    "compile_function",
    "function_tree",
    "innermost",
    "original_location",
    "source_diff",
]
