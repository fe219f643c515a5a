"""The model behind the interface of a file: flat tensors in, flat tensors out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from mmrewrite.capture.inputs import Inputs, replace_tensors
from mmrewrite.capture.signature import describe_outputs, flatten_result, from_file, to_file
from mmrewrite.capture.speedups.fast_sizes import declare_ranges
from mmrewrite.errors import ExportError
from mmrewrite.runtime.signature import Signature
from mmrewrite.torch_compat.export_program import assume


def call_model(model: Callable[..., Any], example: Inputs, tensors: Sequence[torch.Tensor]) -> Any:
    """Call the model as the example does, on other tensors. Errors are traced back to here."""
    inputs = replace_tensors(example, tensors)
    return model(*inputs.args, **inputs.kwargs)


@dataclass
class Interface:
    """What a `FlatModel` knows and learns, kept apart because capture restores a module's state."""

    example: Inputs
    signature: Signature  # gains its outputs when the model is called
    output_names: Sequence[str] = ()
    sizes: list[tuple[str, Any]] = field(default_factory=list)  # each axis, as last passed in


class FlatModel(nn.Module):
    def __init__(self, model: nn.Module, interface: Interface):
        super().__init__()
        self.model, self.interface, self.training = model, interface, False

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        interface = self.interface
        signature = interface.signature
        interface.sizes = [
            (axis, tensor.shape[dim])
            for spec, tensor in zip(signature.inputs, tensors, strict=True)
            for dim, axis in enumerate(spec.shape)
            if isinstance(axis, str)
        ]
        _declare_ranges(signature, interface.sizes)
        given = [
            from_file(t, spec.dtype) for t, spec in zip(tensors, signature.inputs, strict=True)
        ]
        result = call_model(self.model, interface.example, given)
        interface.signature = describe_outputs(
            signature, result, interface.output_names, interface.sizes
        )
        if not interface.signature.outputs:
            raise ExportError(
                "The model returns no tensor or number, so there is nothing to export."
            )
        return tuple(to_file(tensor) for _, tensor in flatten_result(result)[1])


def _declare_ranges(signature: Signature, sizes: Sequence[tuple[str, Any]]) -> None:
    """Tell the capture what the user has promised, so that it needn't assume it."""
    first: dict[str, Any] = {}
    for name, size in sizes:
        if not isinstance(size, torch.SymInt):
            continue
        if name in first:
            assume(size == first[name])
            continue
        first[name], axis = size, signature.axes[name]
        assume(size >= axis.smallest)
        if axis.largest is not None:
            assume(size <= axis.largest)
        if axis.step > 1:
            assume(size % axis.step == 0)
    for size in list(first.values())[:1]:
        declare_ranges(size)
