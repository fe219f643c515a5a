"""Match a call with tensors against a signature, and refuse what the file can't take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mmrewrite.capture.inputs import Inputs, as_inputs
from mmrewrite.capture.signature import to_array
from mmrewrite.errors import ConfigError, ExportError
from mmrewrite.runtime.binding import check_shapes, check_values, flat_inputs, has_limits
from mmrewrite.runtime.signature import Signature, TensorSpec


def bind(signature: Signature, call: Inputs, integer_bits: int = 64) -> list[torch.Tensor]:
    """Return the call's tensors in the file's order. `integer_bits` is the backend's."""
    given = flat_inputs(signature, call.args, call.kwargs)
    tensors = [as_tensor(*pair) for pair in zip(given, signature.inputs, strict=True)]
    check_shapes(signature, tensors)
    check_tensors(signature, tensors, integer_bits)
    return tensors


def check_tensors(signature: Signature, tensors: Sequence[torch.Tensor], integer_bits: int) -> None:
    """Raise `ExportError` if a tensor holds a value that the file doesn't take."""
    for spec, tensor in zip(signature.inputs, tensors, strict=True):
        if has_limits(signature, spec, integer_bits):
            check_values(signature, spec, to_array(tensor), integer_bits)


def as_tensor(value: Any, spec: TensorSpec) -> torch.Tensor:
    """Return a tensor or an array as a tensor, if it has the input's dtype."""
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


def bind_check_inputs(
    signature: Signature, given: Any, integer_bits: int = 64
) -> dict[str, Sequence[torch.Tensor]]:
    """Flatten each of `check_inputs`, under the name that reports give it."""
    named: dict[str, Sequence[torch.Tensor]] = {}
    for index, item in enumerate([given] if isinstance(given, Inputs) else given):
        inputs, name = as_inputs(item), f"check_inputs[{index}]"
        try:
            named[name] = bind(signature, inputs, integer_bits)
        except ExportError as error:
            raise ConfigError(f"{name} doesn't fit the export: {error}") from None
    return named
