"""Syntax-tree rules: parse a function, edit it, and compile it beside the original."""

from mmrewrite.source.functions import (
    compile_function,
    function_tree,
    original_location,
    source_diff,
)
from mmrewrite.source.parsing import SourceError, class_tree, innermost

__all__ = [
    "SourceError",
    "class_tree",
    "compile_function",
    "function_tree",
    "innermost",
    "original_location",
    "source_diff",
]
