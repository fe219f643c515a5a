"""Match the arguments of a call against a signature, and refuse what the file can't take."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmrewrite.errors import ExportError, did_you_mean
from mmrewrite.runtime.conditions import satisfied
from mmrewrite.runtime.dynamic_cache import NOTHING, like_exported, with_empty_arrays
from mmrewrite.runtime.signature import Signature, TensorSpec, ValueRange
from mmrewrite.runtime.structure import (
    Layout,
    children,
    constant,
    is_array,
    kind_of,
    parts,
    value_of,
)

_STAND_INS = ("dict", "Fields", "Record", "SimpleNamespace")


def flat_inputs(
    signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any], same_types: bool = False
) -> list[Any]:
    """Return what a call has in the places of the file's inputs, in their order.

    With `same_types`, a container or an object must be of the example's class, or a plain stand-in.
    """
    if len(args) > len(signature.positional):
        raise ExportError(
            f"The model takes {len(signature.positional)} positional arguments "
            f"({', '.join(signature.positional)}), and {len(args)} were given."
        )
    given = dict(zip(signature.positional, args, strict=False))
    found: dict[int, Any] = {}
    specs = signature.given_inputs
    numbers = {spec.name: index for index, spec in enumerate(specs)} if kwargs else {}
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
        _match(layout, value, name, found, same_types)
    if missing := [spec.name for i, spec in enumerate(specs) if i not in found]:
        raise ExportError(f"The input {missing[0]!r} is missing. Pass it as in the export.")
    inputs = [found[index] for index in range(len(specs))]
    return with_empty_arrays(specs, inputs) if any(x is NOTHING for x in inputs) else inputs


def _match(layout: Layout, value: Any, where: str, found: dict[int, Any], same_types: bool) -> None:
    if "tensor" in layout:
        found[layout["tensor"]] = value
    elif "constant" in layout or "repr" in layout:
        if is_array(value) and value.ndim == 0:  # a flag of a cache that a file returned
            value = value.item() if constant(value.item()) == layout else value
        if constant(value) not in (layout, {"constant": layout.get("repr")}):
            shown = "a tensor" if is_array(value) else f"{value!r:.80}"
            raise ExportError(
                f"{where} was fixed at {value_of(layout)!r} by the export, and can't be {shown}. "
                "Export again with that value, or make it a tensor."
            )
    else:
        layout, value = like_exported(layout, value, may_be_empty=not same_types)
        expected, items = parts(layout), children(value)
        if items is not None and isinstance(value, (list, tuple)) and len(items) == len(expected):
            items = dict(zip(expected, items.values(), strict=True))
        elif items is not None:
            items = {value_of(constant(key)): item for key, item in items.items()}
        if items is None or items.keys() != expected.keys():
            got = f"a {type(value).__name__}" if items is None else list(items)
            raise ExportError(f"{where} was exported with the items {list(expected)}, not {got}.")
        kind = layout.get("type") or next(iter(layout))
        is_alike = kind in (type(value).__name__, kind_of(value))
        if same_types and not is_alike and type(value).__name__ not in _STAND_INS:
            raise ExportError(f"{where} was a {kind}, not a {type(value).__name__}.")
        for key, inner in expected.items():
            _match(inner, items[key], f"{where}.{key}", found, same_types)


def check_shapes(signature: Signature, tensors: Sequence[Any]) -> None:
    """Raise `ExportError` unless the file takes inputs with the `shape`s of these."""
    sizes = signature.sizes_of(tensors)
    for spec, tensor in zip(signature.inputs, tensors, strict=True):
        if len(tensor.shape) != len(spec.shape) or tuple(tensor.shape) != spec.shape_at(sizes):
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


def check_values(signature: Signature, spec: TensorSpec, array: np.ndarray, bits: int) -> None:
    """Raise `ExportError` if an input leaves its value range, or the backend's integers."""
    declared, held = signature.bounds(spec), signature.bounds(spec, bits)
    if (value := _outside(array, spec, declared)) is not None:
        raise ExportError(
            f"{spec.name} holds {value}, which is outside its value range {declared}. "
            "Correct the input, or export with a wider one in value_ranges."
        )
    if held != declared and (value := _outside(array, spec, held)) is not None:
        raise ExportError(
            f"{spec.name} holds {value}, and this backend computes with integers of "
            f"{bits} bits. Make the values smaller first, or use another backend."
        )


def has_limits(signature: Signature, spec: TensorSpec, bits: int) -> bool:
    """Say whether `check_values` can refuse any value of this input."""
    is_declared = spec.name in signature.value_ranges
    return is_declared or signature.bounds(spec, bits) != signature.bounds(spec)


def _outside(array: np.ndarray, spec: TensorSpec, bounds: ValueRange) -> float | None:
    """Return a value beyond the bounds. NaN is one; a bound that the dtype rounded is none."""
    for bound, extreme, sign in zip(bounds, (array.min, array.max), (-1, 1), strict=True):
        if bound is not None and array.size:
            value: float = extreme().item()
            if not sign * value <= sign * bound and value not in _rounded(bound, array, spec):
                return value
    return None


def _rounded(bound: float, array: np.ndarray, spec: TensorSpec) -> list[float]:
    if array.dtype.kind != "f":
        return []
    with np.errstate(over="ignore"):
        found = [float(array.dtype.type(bound))]
    if spec.dtype_name == "bfloat16":  # it has 8 bits of precision, and comes as float32
        fraction, exponent = math.frexp(bound)
        found.append(math.ldexp(round(fraction * 256), exponent - 8))
    return found
