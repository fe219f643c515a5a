"""Dynamic quantization: each call spreads a grid over its own input, and multiplies integers.

scale = (max(x, 0) - min(x, 0)) / top,  zero = round(-min(x, 0) / scale)
y = (Q(x) - zero) (W - its zero) * scale * its scale + bias

`top` is 127 where torch reduces the range, so ONNX's DynamicQuantizeLinear would round otherwise.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from mmrewrite.capture.sizes.derived_sizes import untraced
from mmrewrite.onnx.builder import Builder, Value, loop, maximum, minimum, where
from mmrewrite.onnx.builder.value import emit
from mmrewrite.rules.operators.common import translation
from mmrewrite.torch_compat.quantized import Weight

Array = TypeVar("Array", Tensor, Value)

_LEAST_SCALE = 6.1e-5  # torch's own
_PRODUCT = "Tensor weight, Tensor? scales, Tensor? zeros, Tensor? bias, int top"
_library = torch.library.Library("mmrewrite", "FRAGMENT")
_library.define(f"dynamic_linear(Tensor x, {_PRODUCT}) -> Tensor")
_library.define(
    f"dynamic_steps(Tensor gates, Tensor present, Tensor[] states, {_PRODUCT}) -> Tensor[]"
)


def linear(x: Tensor, weight: Weight, reduce_range: bool) -> Tensor:
    """Return what `quantized::linear_dynamic` does."""
    return torch.ops.mmrewrite.dynamic_linear(x, *_operands(weight, reduce_range))  # type: ignore[no-any-return]


def _operands(weight: Weight, reduce_range: bool) -> tuple[Any, ...]:
    """Without VNNI, x86 saturates on a full uint8 times an int8. It doesn't on two uint8."""
    is_reduced = reduce_range and torch.backends.quantized.engine != "qnnpack"  # which ignores it
    integers, scales, zeros, _, bias = weight
    with untraced():
        if zeros is not None and not is_reduced:
            integers, zeros = (integers.short() + 128).byte(), zeros + 128
        zeros = None if zeros is None else zeros.to(integers.dtype)
        return integers.T.contiguous(), scales, zeros, bias, 127 if is_reduced else 255


def recurrent(
    x: Tensor,
    batch_sizes: Tensor | None,
    states: Sequence[Tensor],
    cells: Sequence[tuple[Weight, Weight, bool]],
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Return what `quantized_lstm`, with two states, or `quantized_gru` does.

    A packed sequence is padded with zeros, which change no grid.
    """
    x, batch = x.transpose(0, 1) if batch_first else x, torch.arange(states[0].shape[1])
    if batch_sizes is None:
        present = torch.ones(*x.shape[:2], 1, dtype=torch.bool)
    else:
        present = (batch < batch_sizes[:, None]).unsqueeze(-1)
        rows = (batch_sizes.cumsum(0) - batch_sizes)[:, None] + batch
        x = x[rows * present[..., 0]] * present
    finals, directions = [], 1 + bidirectional
    for first in range(0, len(cells), directions):
        outputs = []
        for k in range(first, first + directions):
            for_input, for_state, reduce_range = cells[k]
            given = [linear(x, for_input, reduce_range), present]
            given = [each.flip(0) for each in given] if k > first else given
            *last, y = torch.ops.mmrewrite.dynamic_steps(
                *given, [state[k] for state in states], *_operands(for_state, reduce_range)
            )
            outputs.append(y.flip(0) if k > first else y)
            finals.append(last)
        x = torch.cat(outputs, -1)
    if batch_sizes is not None:
        x = x[present[..., 0]]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


def step(from_input: Array, from_state: Array, states: Sequence[Array]) -> list[Array]:
    """Return the next states of an LSTM, which has two, or of a GRU, given its gates' two terms."""

    def gates(x: Array, count: int) -> list[Array]:
        if isinstance(x, Tensor):
            return list(x.chunk(count, -1))
        return list(emit("Split", x, axis=-1, num_outputs=count, dtype=[x.dtype] * count))

    def sigmoid(x: Array) -> Array:
        return x.sigmoid() if isinstance(x, Tensor) else emit("Sigmoid", x)

    if len(states) == 2:
        enter, forget, cell, leave = gates(from_input + from_state, 4)
        memory = sigmoid(forget) * states[1] + sigmoid(enter) * cell.tanh()
        return [sigmoid(leave) * memory.tanh(), memory]
    (reset, keep, new), (own_reset, own_keep, own) = gates(from_input, 3), gates(from_state, 3)
    new = (new + sigmoid(reset + own_reset) * own).tanh()
    return [(states[0] - new) * sigmoid(keep + own_keep) + new]


@translation("mmrewrite::dynamic_linear")
def dynamic_linear(
    g: Builder, x: Value, weight: Value, scales: Any, zeros: Any, bias: Any, top: int
) -> Value:
    if scales is None:
        y = x @ weight.to(x.dtype)
    else:
        low, high = minimum(x.amin(), 0).double(), maximum(x.amax(), 0).double()
        scale = where(high > low, (high - low) / top, 0.1)
        zero = (-low / scale).round().to(torch.uint8)
        scale = maximum(scale.to(x.dtype), _LEAST_SCALE)
        integers = g.op("QuantizeLinear", x, scale, zero, dtype=torch.uint8)
        y = g.op("MatMulInteger", integers, weight, zero, zeros, dtype=torch.int32)
        y = y.to(x.dtype) * (scale * scales)
    return y if bias is None else y + bias


@translation("mmrewrite::dynamic_steps")
def dynamic_recurrence(
    g: Builder, gates: Value, present: Value, states: Sequence[Value], *product: Any
) -> list[Value]:
    """A Loop over time, in which a sequence that isn't `present` keeps its state."""

    def body(time: Value, *before: Value) -> list[Value]:
        active = present.take(0, time)
        hidden = dynamic_linear(g, where(active, before[0], 0), *product)
        after = step(gates.take(0, time), hidden, before)
        kept = [where(active, new, old) for new, old in zip(after, before, strict=True)]
        return [*kept, where(active, after[0], 0)]

    return loop(gates.size(0), body, *states)


def _linear_in_torch(
    x: Tensor, weight: Tensor, scales: Any, zeros: Any, bias: Any, top: int
) -> Tensor:
    """The check runs captured programs, and operators alone."""
    if scales is None or not x.numel():
        y = x @ weight.float()
    else:
        low, high = x.min().clamp(max=0).double(), x.max().clamp(min=0).double()
        scale = torch.where(high > low, (high - low) / top, 0.1)
        zero, scale = (-low / scale).round(), scale.float().clamp(min=_LEAST_SCALE)
        steps = ((x / scale).round() + zero).clamp(0, 255) - zero
        y = (steps.double() @ (weight.double() - zeros)).float() * (scale * scales)
    return y if bias is None else y + bias


def _steps_in_torch(
    gates: Tensor, present: Tensor, states: Sequence[Tensor], *product: Any
) -> list[Tensor]:
    outputs = []
    for given, active in zip(gates, present, strict=True):
        after = step(given, _linear_in_torch(states[0] * active, *product), states)
        states = [new.where(active, old) for new, old in zip(after, states, strict=True)]
        outputs.append(after[0] * active)
    return [*states, torch.stack(outputs)]


def _linear_shape(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[1])


def _steps_shapes(
    gates: Tensor, present: Tensor, states: Sequence[Tensor], *_: Any
) -> list[Tensor]:
    shapes = [*(state.shape for state in states), (gates.shape[0], *states[0].shape)]
    return [gates.new_empty(shape) for shape in shapes]


_library.impl("dynamic_linear", _linear_in_torch, "CPU")
_library.impl("dynamic_linear", _linear_shape, "Meta")
_library.impl("dynamic_steps", _steps_in_torch, "CPU")
_library.impl("dynamic_steps", _steps_shapes, "Meta")
