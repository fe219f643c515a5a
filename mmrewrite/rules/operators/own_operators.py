"""Operators that exist between capture and ONNX, for what no operator of torch can say."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def define(schema: str, compute: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """`compute` is the operator in eager PyTorch, and `shapes` gives empty results like its own."""
    name, bracket, signature = schema.partition("(")
    if not hasattr(torch.ops.mmrewrite, name):
        torch.library.define(f"mmrewrite::{name}", bracket + signature)
        torch.library.impl(f"mmrewrite::{name}", "default", compute)
        torch.library.register_fake(f"mmrewrite::{name}", shapes)
    return getattr(torch.ops.mmrewrite, name).default


def bound_for_onnx() -> bool:
    """Any other format would keep the operator, and then not run without mmrewrite."""
    return bool(torch.onnx.is_in_onnx_export())
