"""The model behind the interface of a file: flat tensors in, flat tensors out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from mmrewrite.capture.inputs import Inputs, replace_tensors
from mmrewrite.capture.locations import at, line_of_model
from mmrewrite.capture.signature import describe_outputs, flatten_result, from_file, to_file
from mmrewrite.capture.speedups.fast_sizes import declare_ranges
from mmrewrite.capture.weights import knowing_weights, weights_of
from mmrewrite.core.activation import Lowering
from mmrewrite.errors import ExportError
from mmrewrite.runtime.axes import terms_of
from mmrewrite.runtime.signature import Signature
from mmrewrite.torch_compat.export_program import assume
from mmrewrite.torch_compat.fake_kernels import keep_constants_in_use

if TYPE_CHECKING:
    from mmrewrite.capture.state.layout import StateLayout


def call_model(model: Callable[..., Any], example: Inputs, tensors: Sequence[torch.Tensor]) -> Any:
    """Call the model as the example does, on other tensors. Errors are traced back to here."""
    inputs = replace_tensors(example, tensors)
    return model(*inputs.args, **inputs.kwargs)


@dataclass(frozen=True, eq=False)
class ModelCall:
    """The call to capture, under the rules of `lowering`, which must be open.

    `tensors` take the places of those in `example`, and are as a file has them. With `state`, the
    last of them are the model's state.
    """

    lowering: Lowering
    example: Inputs
    signature: Signature
    tensors: tuple[torch.Tensor, ...]
    output_names: Sequence[str] = ()
    optimize: bool = True
    state: StateLayout | None = None

    @property
    def model(self) -> nn.Module:
        model: nn.Module = self.lowering.activation.model
        return model


# Gets the signature with the outputs that a call gave, and the dynamic sizes that it was given.
Observer = Callable[[Signature, Sequence[tuple[str, Any]]], None]


class FlatModel(nn.Module):
    """A tracer returns only a graph, so `observe` is told how the result was structured."""

    def __init__(self, call: ModelCall, observe: Observer):
        super().__init__()
        self.model, self.training = call.model, False
        real = weights_of(call.model)
        self._describe = lambda: (call, observe, real)  # a tracer searches attributes for tensors

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        call, observe, real = self._describe()
        pairs = list(zip(call.signature.inputs, tensors, strict=True))
        sizes = [
            (axis, tensor.shape[dim])
            for spec, tensor in pairs
            for dim, axis in enumerate(spec.shape)
            if isinstance(axis, str)
        ]
        _declare_ranges(call.signature, sizes)
        given = [from_file(tensor, spec.dtype) for spec, tensor in pairs]
        with knowing_weights(self.model, real, are_constant=not call.state):
            if call.state:
                is_program = call.lowering.exporter == "program" and not torch.jit.is_tracing()
                result = call.state.trace(self.model, call.example, given, is_program)
            else:
                result = call_model(self.model, call.example, given)
        keep_constants_in_use()
        signature = describe_outputs(call.signature, result, call.output_names, sizes)
        if not signature.outputs:
            raise ExportError(
                "The model returns no tensor or number, so there is nothing to export."
                f"{at(line_of_model(self.model))}\n"
                "Return tensors: alone, or in tuples, lists, dicts or objects."
            )
        observe(signature, sizes)
        return tuple(to_file(tensor) for _, tensor in flatten_result(result)[1])


def _declare_ranges(signature: Signature, sizes: Sequence[tuple[str, Any]]) -> None:
    """Tell the capture what the user has promised, so that it needn't assume it."""
    first: dict[str, Any] = {}
    for name, size in sizes:
        if not isinstance(size, torch.SymInt) or name not in signature.axes:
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
    for name, size in sizes:
        if isinstance(size, torch.SymInt) and name not in signature.axes:
            assume(size == sum(dict(sizes)[term] for term in terms_of(name)))
    for size in list(first.values())[:1]:
        declare_ranges(size)
