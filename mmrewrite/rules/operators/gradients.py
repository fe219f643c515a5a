"""A gradient that the model itself takes, such as forces from an energy."""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite.rules.operators.common import capture
from mmrewrite.torch_compat.fake_kernels import is_traced


@capture("torch.autograd.grad")
def gradient_in_graph(origin: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """The backward pass becomes ordinary operators, after a copy of the forward pass."""
    from mmrewrite.capture.gradients import traced_gradients

    if not is_traced(outputs) or isinstance(inputs, dict):
        return NotImplemented
    ends, starts = ([v] if isinstance(v, torch.Tensor) else list(v) for v in (outputs, inputs))
    return traced_gradients(lambda ys, xs: origin(ys, xs, *args, **kwargs), ends, starts)


@capture("torch.Tensor.backward")
def backward_in_graph(origin: Any, output: Any, gradient: Any = None, **options: Any) -> Any:
    """Only what the model has itself marked gets a `grad`: a file's parameters have none."""
    from mmrewrite.capture.gradients import leaves_under_way

    if not is_traced(output):
        return NotImplemented
    leaves = options.get("inputs")
    leaves = [leaves] if isinstance(leaves, torch.Tensor) else leaves or leaves_under_way()
    found = torch.autograd.grad(output, leaves, gradient, allow_unused=True)
    for leaf, part in zip(leaves, found, strict=True):
        if part is not None:
            leaf.grad = part if leaf.grad is None else leaf.grad + part
    return None
