"""Match the arguments of a call against a signature, and refuse what the file can't take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from mmrewrite.capture.inputs import Inputs, as_inputs
from mmrewrite.capture.signature import Signature, TensorSpec, ValueRange, to_array
from mmrewrite.capture.structure import Layout, children, constant, parts, value_of
from mmrewrite.errors import ConfigError, ExportError, did_you_mean
from mmrewrite.runtime.conditions import satisfied


def bind(
    signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any], integer_bits: int = 64
) -> list[torch.Tensor]:
    """Return the call's tensors in the file's order. `integer_bits` is the backend's."""
    if len(args) > len(signature.positional):
        raise ExportError(
            f"The model takes {len(signature.positional)} positional arguments "
            f"({', '.join(signature.positional)}), and {len(args)} were given."
        )
    given = dict(zip(signature.positional, args, strict=False))
    found: dict[int, Any] = {}
    numbers = {spec.name: index for index, spec in enumerate(signature.inputs)}
    for name, value in kwargs.items():
        if name in given:
            raise ExportError(f"The argument {name!r} was given twice.")
        if name in numbers and name not in signature.arguments:
            found[numbers[name]] = value
        elif name not in signature.ignored or name in signature.arguments:
            given[name] = value
    for name, value in given.items():
        layout = signature.arguments.get(name) or signature.defaults.get(name)
        if layout is None:
            hint = did_you_mean(name, signature.arguments)
            raise ExportError(f"The model was not exported with an argument {name!r}.{hint}")
        _match(layout, value, name, found)
    if missing := [spec.name for i, spec in enumerate(signature.inputs) if i not in found]:
        raise ExportError(f"The input {missing[0]!r} is missing. Pass it as in the export.")
    tensors = [_as_tensor(found[index], spec) for index, spec in enumerate(signature.inputs)]
    check_shapes(signature, tensors)
    check_values(signature, tensors, integer_bits)
    return tensors


def _match(layout: Layout, value: Any, where: str, found: dict[int, Any]) -> None:
    if "tensor" in layout:
        found[layout["tensor"]] = value
    elif "constant" in layout or "repr" in layout:
        if torch.is_tensor(value) and value.dim() == 0:  # a flag of a cache that a file returned
            value = value.item() if constant(value.item()) == layout else value
        if constant(value) not in (layout, {"constant": layout.get("repr")}):
            shown = "a tensor" if torch.is_tensor(value) else f"{value!r:.80}"
            raise ExportError(
                f"{where} was fixed at {value_of(layout)!r} by the export, and can't be {shown}. "
                "Export again with that value, or make it a tensor."
            )
    else:
        expected, items = parts(layout), children(value)
        if items is not None and isinstance(value, (list, tuple)) and len(items) == len(expected):
            items = dict(zip(expected, items.values(), strict=True))
        elif items is not None:
            items = {value_of(constant(key)): item for key, item in items.items()}
        if items is None or items.keys() != expected.keys():
            got = f"a {type(value).__name__}" if items is None else list(items)
            raise ExportError(f"{where} was exported with the items {list(expected)}, not {got}.")
        for key, inner in expected.items():
            _match(inner, items[key], f"{where}.{key}", found)


def _as_tensor(value: Any, spec: TensorSpec) -> torch.Tensor:
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
        shareable = value.flags.writeable and value.flags.c_contiguous and value.dtype.isnative
        native = value.dtype.newbyteorder("=")
        value = torch.from_numpy(value if shareable else np.array(value, native, order="C"))
    if not torch.is_tensor(value):
        raise ExportError(
            f"{spec.name} must be a tensor or an array, not a {type(value).__name__}."
        )
    if value.dtype != spec.dtype:
        raise ExportError(f"{spec.name} must be {spec.dtype}, not {value.dtype}. Convert it.")
    return value


def check_shapes(signature: Signature, tensors: Sequence[torch.Tensor]) -> None:
    sizes = signature.sizes_of(tensors)
    for spec, tensor in zip(signature.inputs, tensors, strict=True):
        if tensor.dim() != len(spec.shape) or tuple(tensor.shape) != spec.shape_at(sizes):
            shape = ", ".join(f"{n}={sizes[n]}" if n in sizes else str(n) for n in spec.shape)
            raise ExportError(
                f"{spec.name} has the shape {list(tensor.shape)}, and the export takes [{shape}]. "
                "To let a size vary, name it in dynamic_axes and export again."
            )
    for name, size in sizes.items():
        axis = signature.axes[name]
        if not axis.allows(size):
            remedy = "with min=0" if size == 0 else "with a wider range"
            raise ExportError(
                f"{name}={size} is outside {axis}, the range that was exported and checked. "
                f"Export again {remedy}."
            )
    for condition in signature.conditions:
        if not satisfied(condition, sizes):
            given = ", ".join(f"{name}={size}" for name, size in sizes.items())
            raise ExportError(
                f"The file is right only where {condition}, and this call has {given}. Resize or "
                "pad the inputs, or export with an example of such sizes."
            )


def check_values(
    signature: Signature, tensors: Sequence[torch.Tensor], integer_bits: int = 64
) -> None:
    if not signature.value_ranges and integer_bits == 64:
        return
    for spec, tensor in zip(signature.inputs, tensors, strict=True):
        declared = signature.bounds(spec)
        if (value := _outside(tensor, declared)) is not None:
            raise ExportError(
                f"{spec.name} holds {value}, which is outside its value range {declared}. "
                "Correct the input, or export with a wider one in value_ranges."
            )
        held = signature.bounds(spec, integer_bits)
        if held != declared and (value := _outside(tensor, held)) is not None:
            raise ExportError(
                f"{spec.name} holds {value}, and this backend computes with integers of "
                f"{integer_bits} bits. Make the values smaller first, or use another backend."
            )


def _outside(tensor: torch.Tensor, bounds: ValueRange) -> float | None:
    """Return a value beyond the bounds. NaN is one; a bound that the dtype rounded is none."""
    low, high = bounds
    if (low is None and high is None) or not tensor.numel():
        return None
    array = to_array(tensor)
    for bound, extreme, sign in ((low, array.min().item(), -1), (high, array.max().item(), 1)):
        if bound is not None and tensor.is_floating_point():
            bound = torch.tensor(bound, dtype=tensor.dtype).item()
        if bound is not None and not sign * extreme <= sign * bound:
            return extreme  # type: ignore[no-any-return]
    return None


def bind_check_inputs(
    signature: Signature, given: Any, integer_bits: int = 64
) -> dict[str, Sequence[torch.Tensor]]:
    """Flatten each of `check_inputs`, under the name that reports give it."""
    named: dict[str, Sequence[torch.Tensor]] = {}
    for index, item in enumerate([given] if isinstance(given, Inputs) else given):
        inputs, name = as_inputs(item), f"check_inputs[{index}]"
        try:
            named[name] = bind(signature, inputs.args, inputs.kwargs, integer_bits)
        except ExportError as error:
            raise ConfigError(f"{name} doesn't fit the export: {error}") from None
    return named
