"""Reconcile the declared ranges of sizes and of values with the example and its dynamic axes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from mmrewrite.capture.binding import check_tensors
from mmrewrite.config import ShapeRange
from mmrewrite.errors import ConfigError, ExportError, did_you_mean
from mmrewrite.runtime.axes import Axis
from mmrewrite.runtime.signature import Signature, Sizes, TensorSpec, ValueRange


def apply_ranges(
    signature: Signature, example: Sequence[torch.Tensor], ranges: Mapping[str, ShapeRange]
) -> tuple[Signature, dict[str, Sizes]]:
    """Return the signature with narrowed axes, and the sizes that the config asks to be probed."""
    start = signature.sizes_of(example)
    asked: dict[str, dict[str, int]] = {"min": {}, "opt": {}, "max": {}}
    for name, shapes in ranges.items():
        spec = _input(signature, name, len(ranges))
        for bound, sizes in asked.items():
            if shape := getattr(shapes, bound):
                _read(spec, bound, shape, sizes)
    for name in signature.axes:
        signature = signature.narrowed([Axis(name, asked["min"].get(name), asked["max"].get(name))])
        axis = signature.axes[name]
        if not axis.allows(start[name]):
            raise ConfigError(
                f"The example has {name}={start[name]}, and the config's shapes allow {axis}. "
                "Give an example within that range, or widen it."
            )
    probes: dict[str, Sizes] = {
        f"config's {bound}_shape": {
            **start,
            **{n: signature.axes[n].nearest(sizes[n]) for n in sizes.keys() & start.keys()},
        }
        for bound, sizes in asked.items()
        if sizes
    }
    return signature, probes


def apply_value_ranges(
    signature: Signature,
    example: Sequence[torch.Tensor],
    ranges: Mapping[str, ValueRange],
    integer_bits: int,
) -> Signature:
    """Return the signature with these ranges. A nested argument's holds for each tensor in it."""
    names, found = [spec.name for spec in signature.inputs], dict(signature.value_ranges)
    for key in sorted(ranges, key=len):
        if not (inside := inputs_named(key, names)):
            hint = did_you_mean(key, names) or f" The inputs are {', '.join(names)}."
            raise ConfigError(f"value_ranges names {key!r}, which is not an input.{hint}")
        found |= dict.fromkeys(inside, ranges[key])
    signature = dataclasses.replace(signature, value_ranges=found)
    try:
        check_tensors(signature, example, integer_bits)
    except ExportError as error:
        raise ConfigError(f"The example doesn't fit the export: {error}") from None
    return signature


def inputs_named(key: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if f"{name}.".startswith(f"{key}.")]


def _input(signature: Signature, name: str, count: int) -> TensorSpec:
    specs = {spec.name: spec for spec in signature.inputs}
    if name not in specs and name == "input" and count == len(specs) == 1:
        return signature.inputs[0]  # mmdeploy's name for a lone input
    if name not in specs:
        hint = did_you_mean(name, specs) or f" The inputs are {', '.join(specs)}."
        raise ConfigError(f"The config gives shapes for {name!r}, which is not an input.{hint}")
    return specs[name]


def _read(spec: TensorSpec, bound: str, shape: Sequence[int], sizes: dict[str, int]) -> None:
    where = f"The {bound}_shape of {spec.name}, {list(shape)},"
    if len(shape) != len(spec.shape):
        raise ConfigError(f"{where} has {len(shape)} axes, and the example has {len(spec.shape)}.")
    for number, (axis, size) in enumerate(zip(spec.shape, shape, strict=True)):
        if not isinstance(axis, str):
            if size != axis:
                raise ConfigError(
                    f"{where} contradicts dynamic_axes, which leaves axis {number} fixed at the "
                    f"example's {axis}. Make that axis dynamic, or correct the shape."
                )
        elif sizes.setdefault(axis, size) != size:
            raise ConfigError(
                f"{where} contradicts dynamic_axes: {axis} would be both {sizes[axis]} and {size}. "
                "Axes with one name have one size."
            )
