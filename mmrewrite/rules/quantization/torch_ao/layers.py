"""The operators in `torch.ops.quantized`, on stand-ins. Each has the arguments of its original."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmrewrite.capture.sizes.derived_sizes import untraced
from mmrewrite.rules.quantization.torch_ao import dynamic
from mmrewrite.rules.quantization.torch_ao.tensors import (
    Function,
    Grid,
    Quantized,
    apply,
    grid_after,
    overwrite,
    refuse,
)
from mmrewrite.torch_compat.quantized import Weight, is_packed, unpack, unpack_cell


class Packed:
    """Stands for packed parameters, and unpacks them once."""

    def __init__(self, packed: Any):
        self.packed = packed

    @functools.cached_property
    def weight(self) -> Weight:
        with untraced():
            return unpack(self.packed)

    @functools.cached_property
    def cell(self) -> tuple[Weight, Weight, bool]:
        with untraced():
            return unpack_cell(self.packed)

    @functools.cached_property
    def geometry(self) -> dict[str, Any]:
        """A convolution's keyword arguments."""
        names = ["stride", "padding", "dilation", "groups"]
        names += ["output_padding"] * bool(self.packed.transpose())
        return {name: getattr(self.packed, name)() for name in names}


def stand_in(value: Any) -> Any:
    """Return the stand-in for packed parameters or a quantized tensor, or else the value."""
    if isinstance(value, Tensor) and value.is_quantized:
        with untraced():
            grid = Grid.of(value.q_scale(), value.q_zero_point(), value.dtype)
            return Quantized(value.int_repr(), grid)
    return Packed(value) if is_packed(value) else value


def dequantized(weight: Weight) -> Tensor:
    """Return a weight in float, by operators that keep its integers in the file."""
    integers, scales, zeros, axis, _ = weight
    if scales is None or zeros is None:
        return integers.float()
    limits = torch.iinfo(integers.dtype)
    if scales.numel() == 1:
        with untraced():
            grid = Grid(float(scales), int(zeros), limits.min, limits.max, integers.dtype)
        return grid.dequantize(integers)
    operator = torch.ops.quantized_decomposed.dequantize_per_channel
    return operator(integers, scales, zeros, axis, limits.min, limits.max, integers.dtype)  # type: ignore[no-any-return]


def _requantizing(function: Function, then: Function | None = None, at: int = -2) -> Function:
    """Make an operator of a float function. The result's scale and zero point start `at`."""

    def operator(*args: Any) -> Quantized:
        start = at % len(args)
        scale, zero = args[start : start + 2]
        first = args[0][0] if isinstance(args[0], (list, tuple)) else args[0]
        rest = [*args[:start], *args[start + 2 :]]
        y = function(*(x.dequantize() if isinstance(x, Quantized) else x for x in rest))
        scale = first.grid.scale if scale is None else scale
        zero = first.grid.zero if zero is None else zero
        return Grid.of(scale, zero, first.dtype).quantize(then(y) if then else y)

    return operator


def _linear(x: Tensor, packed: Packed) -> Tensor:
    return F.linear(x, dequantized(packed.weight), packed.weight.bias)


def _convolution(rank: int, x: Tensor, packed: Packed) -> Tensor:
    """One of a single axis is packed as one of two, with a first kernel size of 1."""
    weight, geometry = packed.weight, packed.geometry
    if rank == 1:
        with untraced():
            weight = weight._replace(integers=weight.integers.squeeze(2))
        geometry = {name: x if name == "groups" else x[-1:] for name, x in geometry.items()}
    name = f"conv_transpose{rank}d" if "output_padding" in geometry else f"conv{rank}d"
    return getattr(F, name)(x, dequantized(weight), weight.bias, **geometry)  # type: ignore[no-any-return]


def _convolution_and_sum(x: Tensor, other: Tensor, packed: Packed) -> Tensor:
    return _convolution(2, x, packed) + other


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, eps: float) -> Tensor:
    return F.batch_norm(x, mean, var, weight, bias, eps=eps)


def _cat(tensors: Sequence[Quantized], dim: int) -> Tensor:
    return torch.cat([x.dequantize() for x in tensors], dim)


def _arithmetic(name: str, relu: bool) -> Function:
    """With a number, the kernel chooses the grid, and rounds what it adds to whole steps."""
    on_tensors = _requantizing(getattr(torch, name), torch.relu if relu else None)

    def operator(a: Any, b: Any, *grid: Any) -> Quantized:
        if grid:
            return on_tensors(a, b, *grid)  # type: ignore[no-any-return]
        x, number = (a, b) if isinstance(a, Quantized) else (b, a)
        if not isinstance(number, (int, float)):
            refuse(f"quantized {name} of a number that varies")
        kernel = getattr(torch.ops.quantized, f"{name}_scalar{'_relu' * relu}")
        step = x.grid.scale
        y = (
            x.dequantize() * number
            if name == "mul"
            else x.dequantize() + round(number / step) * step
        )
        return grid_after(kernel, x, number).quantize(torch.relu(y) if relu else y)

    return operator


def _relu6(x: Quantized, inplace: bool = False) -> Quantized:
    y = x.grid.quantize(F.relu6(x.dequantize()))
    return overwrite(x, y) if inplace else y


def _leaky_relu(x: Quantized, slope: float, inplace: bool, *grid: Any) -> Quantized:
    return _requantizing(F.leaky_relu)(x, slope, *grid)  # type: ignore[no-any-return]


def _embedding(packed: Packed, indices: Tensor, pruned_weights: bool = False) -> Tensor:
    """Only the rows that are looked up become floats."""
    integers, scales, zeros, *_ = packed.weight
    assert scales is not None and zeros is not None
    flat = indices.reshape(-1)
    rows, scale, zero = (table.index_select(0, flat) for table in (integers, scales, zeros))
    return ((rows.float() - zero[:, None]) * scale[:, None]).view(*indices.shape, rows.shape[1])


def _embedding_bag(
    packed: Packed,
    indices: Tensor,
    offsets: Tensor | None = None,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    pruned_weights: bool = False,
    per_sample_weights: Tensor | None = None,
    compressed_indices_mapping: Tensor | None = None,
    include_last_offset: bool = False,
) -> Tensor:
    """The kernel sums, whatever the mode."""
    if pruned_weights:
        refuse("a pruned embedding bag")
    rows = _embedding(packed, indices)
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(-1)
    if offsets is None:
        return rows.sum(1)
    every = torch.arange(rows.shape[0], dtype=offsets.dtype)
    return F.embedding_bag(
        every, rows, offsets, mode="sum", include_last_offset=include_last_offset
    )


def _dynamic_linear(x: Tensor, packed: Packed, reduce_range: bool = False) -> Tensor:
    return dynamic.linear(x, packed.weight, reduce_range)


def _recurrent(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """The forms for a packed sequence have its batch sizes first, and no `batch_first`."""
    is_packed = not isinstance(args[2], bool)
    sizes, (hidden, cells, _, _, dropout, train, both, *first) = (
        (args[0], args[1:]) if is_packed else (None, args)
    )
    if train and dropout:
        refuse("a quantized recurrent layer in training mode")
    states = list(hidden) if isinstance(hidden, (list, tuple)) else [hidden]
    layers = [each.cell for each in cells]
    return dynamic.recurrent(x, sizes, states, layers, both, not is_packed and first[0])


def _cell(activation: Callable[[Tensor], Tensor] | None) -> Function:
    def operator(x: Tensor, hidden: Any, first: Packed, second: Packed, *_: Any) -> Any:
        states = [hidden] if isinstance(hidden, Tensor) else list(hidden)
        terms = _dynamic_linear(x, first, True), _dynamic_linear(states[0], second, True)
        if activation:
            return activation(terms[0] + terms[1])
        after = dynamic.step(*terms, states)
        return after[0] if isinstance(hidden, Tensor) else tuple(after)

    return operator


def _then_relu(function: Function) -> Function:
    return lambda *args: torch.relu(function(*args))


_WITH_RELU: dict[str, Function] = {
    "linear": _linear,
    "cat": _cat,
    "conv2d_add": _convolution_and_sum,
    **{f"conv{n}d": functools.partial(_convolution, n) for n in (1, 2, 3)},
    **{f"batch_norm{suffix}": _batch_norm for suffix in ("", "1d", "2d", "3d")},
}
_PLAIN: dict[str, Function] = {
    **{f"conv_transpose{n}d": functools.partial(_convolution, n) for n in (1, 2, 3)},
    "linear_tanh": lambda x, packed: _linear(x, packed).tanh(),
    "matmul": torch.matmul,
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
    "softmax": torch.softmax,
    "prelu": F.prelu,
    "layer_norm": F.layer_norm,
    "group_norm": F.group_norm,
    "instance_norm": lambda x, weight, bias, eps: F.instance_norm(
        x, None, None, weight, bias, eps=eps
    ),
}
_BY_NAME: dict[str, Function] = {
    **{name: _requantizing(function) for name, function in (_WITH_RELU | _PLAIN).items()},
    **{f"{name}_relu": _requantizing(f, torch.relu) for name, f in _WITH_RELU.items()},
    **{
        f"{name}{scalar}{'_relu' * relu}": _arithmetic(name, relu)
        for name in ("add", "mul")
        for scalar in ("", "_scalar")
        for relu in (False, True)
    },
    "linear_leaky_relu": _requantizing(
        lambda x, w, slope: F.leaky_relu(_linear(x, w), slope), at=2
    ),
    "elu": _requantizing(torch.ops.aten.elu, at=1),
    "celu": _requantizing(torch.celu, at=1),
    "leaky_relu": _leaky_relu,
    "relu6": _relu6,
    "clamp": functools.partial(apply, torch.clamp),
    "threshold": lambda x, *rest: x.grid.quantize(F.threshold(x.dequantize(), *rest)),
    **dict.fromkeys(("embedding_byte", "embedding_4bit"), _embedding),
    **dict.fromkeys(("embedding_bag_byte", "embedding_bag_4bit"), _embedding_bag),
    **dict.fromkeys(("linear_dynamic", "linear_dynamic_fp16"), _dynamic_linear),
    **dict.fromkeys(
        ("linear_relu_dynamic", "linear_relu_dynamic_fp16"), _then_relu(_dynamic_linear)
    ),
    **dict.fromkeys(("quantized_lstm_cell_dynamic", "quantized_gru_cell_dynamic"), _cell(None)),
    "quantized_rnn_tanh_cell_dynamic": _cell(torch.tanh),
    "quantized_rnn_relu_cell_dynamic": _cell(torch.relu),
}
OPERATORS: dict[str, Function] = {
    **{f"quantized::{name}": operator for name, operator in _BY_NAME.items()},
    "quantized_lstm": _recurrent,
    "quantized_gru": _recurrent,
    "quantize_per_tensor": lambda x, *grid: Grid.of(*grid).quantize(x),
}
