"""The inputs and outputs of a file, with the sizes and values that they may have."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from mmrewrite.runtime.axes import Axis, size_of
from mmrewrite.runtime.conditions import satisfied
from mmrewrite.runtime.structure import Layout, constant

if TYPE_CHECKING:
    import torch

Sizes = Mapping[str, int]
ValueRange = tuple[float | None, float | None]  # the least and the greatest; None for no bound


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a file.

    `dtype_name` is torch's name, such as "float32". `shape` holds a size, the name of a dynamic
    axis or a sum of such names, or None for any other varying size.
    """

    name: str
    dtype_name: str
    shape: tuple[int | str | None, ...]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype itself. Reading it imports torch."""
        dtype: torch.dtype = getattr(importlib.import_module("torch"), self.dtype_name)
        return dtype

    def shape_at(self, sizes: Sizes) -> tuple[Any, ...]:
        """Return the shape when the dynamic axes have these sizes."""
        return tuple(size_of(n, sizes) if isinstance(n, str) else n for n in self.shape)


@dataclass(frozen=True)
class Signature:
    """How a model's arguments and result map to the flat inputs and outputs of a file.

    `arguments` has the layout of each argument of the example, and `result` that of the result.
    `positional` are the parameters in the order in which they can be given without a name, and
    `defaults` those that the example left out. `updates` maps an input that the model writes to
    onto the output that holds its new value. `conditions` hold between the sizes of the axes,
    and `value_ranges` bounds the values of some inputs, by name.

    `state` names what the model carries from call to call. For each name, the file has one of its
    last inputs, and among its last outputs the value that this input takes in the next call.
    Likewise, the last `cache` inputs and outputs are a key-value cache, which grows along its last
    axis but one. A caller passes that, or else leaves it to the runtime.
    """

    inputs: tuple[TensorSpec, ...]
    axes: Mapping[str, Axis]
    arguments: Mapping[str, Layout]
    positional: tuple[str, ...] = ()
    defaults: Mapping[str, Layout] = field(default_factory=dict)
    outputs: tuple[TensorSpec, ...] = ()
    result: Layout = field(default_factory=lambda: constant(None))
    updates: Mapping[str, str] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()  # keywords that a call may have, to no effect
    conditions: tuple[str, ...] = ()
    value_ranges: Mapping[str, ValueRange] = field(default_factory=dict)
    state: tuple[str, ...] = ()
    cache: int = 0

    @property
    def given_inputs(self) -> tuple[TensorSpec, ...]:
        """The inputs that a caller passes, which is all but the state."""
        return self.inputs[: len(self.inputs) - len(self.state)]

    @property
    def state_inputs(self) -> tuple[TensorSpec, ...]:
        """The inputs that carry the state."""
        return self.inputs[len(self.inputs) - len(self.state) :]

    @property
    def given_outputs(self) -> tuple[TensorSpec, ...]:
        """The outputs that a caller gets, which is all but the state."""
        return self.outputs[: len(self.outputs) - len(self.state)]

    def allows(self, sizes: Sizes) -> bool:
        """Say whether the dynamic axes may have these sizes."""
        return all(self.axes[name].allows(size) for name, size in sizes.items()) and all(
            satisfied(condition, sizes) for condition in self.conditions
        )

    def ranges(self) -> list[str]:
        """Describe each limit on sizes and values."""
        return [
            *(repr(axis) for axis in self.axes.values() if axis.bounds()),
            *self.conditions,
            *(f"{name} within {pair}" for name, pair in self.value_ranges.items()),
        ]

    def narrower_than(self, other: Signature) -> list[str]:
        """Describe each limit that `other` lacks."""
        return [limit for limit in self.ranges() if limit not in other.ranges()]

    def bounds(self, spec: TensorSpec, integer_bits: int = 64) -> ValueRange:
        """The values that an input may hold: as declared, and as a backend's integers can."""
        low, high = self.value_ranges.get(spec.name, (None, None))
        edge = 2 ** (integer_bits - 1)
        if "int" in spec.dtype_name and np.iinfo(spec.dtype_name).max >= edge:
            low = -edge if low is None else max(low, -edge)
            high = edge - 1 if high is None else min(high, edge - 1)
        return low, high

    def sizes_of(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """The size of each dynamic axis in flat inputs."""
        return {
            axis: size
            for spec, tensor in reversed(list(zip(self.inputs, tensors, strict=True)))
            for axis, size in zip(spec.shape, tensor.shape, strict=False)
            if isinstance(axis, str) and axis in self.axes
        }

    def narrowed(self, axes: Collection[Axis], conditions: Collection[str] = ()) -> Signature:
        """Return the signature that also keeps to these axes' bounds and these conditions."""
        merged = dict(self.axes)
        for axis in axes:
            merged[axis.name] = merged[axis.name].narrowed(axis)
        together = tuple(dict.fromkeys([*self.conditions, *conditions]))
        return dataclasses.replace(self, axes=merged, conditions=together)
