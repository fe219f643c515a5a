"""The state that a runner carries: where a stream starts, and what its calls must keep to."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from mmrewrite.errors import ExportError
from mmrewrite.runtime.binding import check_shapes
from mmrewrite.runtime.loader import Buffer
from mmrewrite.runtime.signature import Signature, TensorSpec


def starting_state(
    signature: Signature, initial: Sequence[np.ndarray], inputs: Sequence[Any]
) -> list[np.ndarray]:
    """Repeat the initial state along the axes that it shares with a first call, such as a batch."""
    sizes, state = _sizes_in(signature, inputs), []
    for spec, array in zip(signature.state_inputs, initial, strict=True):
        for dim, axis in enumerate(spec.shape):
            if axis in sizes and array.shape[dim] == 1:
                array = array.repeat(sizes[axis], dim)
        state.append(array)
    return state


def check_stream(signature: Signature, values: Sequence[Any]) -> None:
    """Raise `ExportError` unless the file takes a call's inputs, followed by its state."""
    count = len(signature.given_inputs)
    sizes, shapes = _sizes_in(signature, values[:count]), []
    for spec, value in zip(signature.state_inputs, values[count:], strict=True):
        # A complex one has a last axis of 2 besides.
        shapes.append(SimpleNamespace(shape=value.shape[: len(spec.shape)]))
        for axis, size in zip(spec.shape, value.shape, strict=False):
            if sizes.get(axis, size) != size:
                raise ExportError(
                    f"This call has {axis}={sizes[axis]}, and the stream began with {size}, as "
                    f"{spec.name} still has. Call reset() first, or use new_stream()."
                )
            if (
                isinstance(axis, str)
                and axis not in sizes
                and not signature.axes[axis].allows(size)
            ):
                raise ExportError(
                    f"{spec.name} has reached the size {size}, which is outside "
                    f"{signature.axes[axis]}. Call reset(), or export again with a wider range."
                )
    check_shapes(signature, [*values[:count], *shapes])


def counters_of(signature: Signature, integer_bits: int) -> list[int]:
    """Return the places in the state of single integers that are wider than the backend's."""
    return [
        index
        for index, spec in enumerate(signature.state_inputs)
        if signature.bounds(spec, integer_bits) != signature.bounds(spec)
        and all(size == 1 for size in spec.shape)
    ]


def check_counter(spec: TensorSpec, value: np.ndarray | Buffer, integer_bits: int) -> None:
    """Raise `ExportError` once a counter is half way to where the backend would wrap it unseen."""
    array = value.read() if isinstance(value, Buffer) else value
    if abs(array.item()) >= 2 ** (integer_bits - 2):
        raise ExportError(
            f"{spec.name} has reached {array.item()}, and this backend computes with integers of "
            f"{integer_bits} bits. Call reset(), or use another backend."
        )


def _sizes_in(signature: Signature, inputs: Sequence[Any]) -> dict[object, int]:
    return {
        axis: size
        for spec, value in zip(signature.given_inputs, inputs, strict=True)
        if len(value.shape) == len(spec.shape)
        for axis, size in zip(spec.shape, value.shape, strict=True)
        if isinstance(axis, str)
    }
