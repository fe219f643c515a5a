"""Write ONNX in the manner of torch: `Value` is a tensor, and these functions add nodes."""

from mmrewrite.onnx.builder.builder import Builder
from mmrewrite.onnx.builder.functions import (
    arange,
    branch,
    cat,
    constant,
    full,
    loop,
    maximum,
    minimum,
    sort,
    stack,
    where,
)
from mmrewrite.onnx.builder.value import Size, Value

__all__ = [
    "Builder",
    "Size",
    "Value",
    "arange",
    "branch",
    "cat",
    "constant",
    "full",
    "loop",
    "maximum",
    "minimum",
    "sort",
    "stack",
    "where",
]
