"""Shapes, padding and broadcasting, in the cases that stock export mishandles."""

from __future__ import annotations

import functools
import string
from collections.abc import Sequence
from typing import Any

import torch

from mmrewrite.capture.sizes.derived_sizes import fixed_if_constant
from mmrewrite.onnx.builder import (
    Builder,
    Size,
    Value,
    arange,
    cat,
    maximum,
    minimum,
    where,
)
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import (
    capture,
    decomposition,
    known,
    same_shape,
    static,
    translation,
)
from mmrewrite.torch_compat.fake_kernels import is_traced


def _stays(call: OperatorCall) -> bool:
    return not call.input.ndim or not known(call.input.shape[call.dim] == 1)


@translation("squeeze.dim", when=_stays, numbers="both")
def squeeze_nothing(g: Builder, x: Value, dim: int) -> Value:
    """torch leaves an axis that is longer than 1, where ONNX's Squeeze fails."""
    return x if g.results[0].ndim == g.call.input.ndim else x.squeeze(dim % g.call.input.ndim)


@translation("copy.default", when=lambda call: not same_shape(call.input, call.src))
def copy_broadcast(g: Builder, x: Value, source: Value, _: bool) -> Value:
    return source.to(x.dtype).expand_as(x).reshape(*x.shape)


@decomposition(
    "stack hstack vstack dstack column_stack",
    when=lambda call: len({x.dtype for x in call.tensors}) > 1,
)
def stack_promoted(call: OperatorCall, tensors: Sequence[torch.Tensor], *rest: Any) -> Any:
    """Stock joins tensors of different dtypes as they are, which makes an invalid file."""
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    return call.op([x.to(dtype) for x in tensors], *rest)


@decomposition("hstack vstack", when=lambda call: all(x.ndim > 1 for x in call.tensors))
def stack_matrices(call: OperatorCall, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Stock maps a subgraph over a sequence, which hides the shapes from runtimes and passes."""
    return torch.cat(list(tensors), int(call.op is torch.ops.aten.hstack.default))


def _crops(call: OperatorCall) -> bool:
    mode = call.arguments.get("mode")
    amounts = call.pad if mode else call.padding
    return mode == "circular" or (mode != "constant" and any(known(n < 0) for n in amounts))


@translation(
    "pad replication_pad1d replication_pad2d replication_pad3d "
    "reflection_pad1d reflection_pad2d reflection_pad3d",
    when=_crops,
)
def pad_by_index(
    g: Builder, x: Value, amounts: Sequence[Size], mode: str = "", _: Any = None
) -> Any:
    """torch pads and then crops, and ONNX the other way round. Before opset 19 it can't wrap."""
    mode = mode or g.call.op.name()
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        dim = x.ndim - 1 - axis
        n = x.size(dim)
        if mode == "circular":
            x = x.slice(dim, maximum(-before, 0), n + minimum(after, 0))
            head = x.slice(dim, x.size(dim) - maximum(before, 0))
            x = cat([head, x, x.slice(dim, 0, maximum(after, 0))], dim)
            continue
        index = arange(n + before + after) - before
        if "reflect" in mode:
            index = where(index < n, index.abs(), 2 * (n - 1) - index)
        x = x.take(dim, minimum(maximum(index, 0), n - 1))
    return x


def _ellipsis_ranks(equation: str, operands: Sequence[Any]) -> list[int | None]:
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    pairs = zip(terms, operands, strict=True)
    return [x.ndim - len(term) + 3 if "..." in term else None for term, x in pairs]


def spelt_out(equation: str, operands: Sequence[Any]) -> str:
    """Write the output, and letters in place of each ellipsis."""
    ranks, equation = _ellipsis_ranks(equation, operands), equation.replace(" ", "")
    left, arrow, output = equation.partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    spare = spare[: max(rank or 0 for rank in ranks)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    pairs = zip(left.split(","), ranks, strict=True)
    terms = [term.replace("...", spare[len(spare) - (rank or 0) :]) for term, rank in pairs]
    return f"{','.join(terms)}->{output.replace('...', spare)}"


def _ellipses_differ(call: OperatorCall) -> bool:
    ranks = set(_ellipsis_ranks(call.equation, call.tensors)) - {None}
    return len(ranks) > 1 or (bool(ranks) and "..." not in call.equation.rpartition("->")[2])


@translation("einsum", when=_ellipses_differ)
def einsum_broadcast(g: Builder, equation: str, operands: Sequence[Value], **_: Any) -> Value:
    """ONNX wants every ellipsis to stand for the same number of axes, and never sums over one."""
    return g.op("Einsum", *operands, equation=spelt_out(equation, operands), ndim=g.results[0].ndim)


@capture("torch.einsum")
def einsum_in_the_written_order(origin: Any, *args: Any) -> Any:
    """Where opt_einsum is installed, torch has it choose an order, for which it needs numbers."""
    operands = args[1] if len(args) == 2 and isinstance(args[1], (list, tuple)) else args[1:]
    if len(operands) < 3 or not isinstance(args[0], str):
        return NotImplemented
    if static(*(size for each in operands for size in each.shape)):
        return NotImplemented
    return torch.ops.aten.einsum(args[0], list(operands))


@translation("polar complex", when=lambda call: not same_shape(*call.args), ir="onnx")
def join_broadcast(g: Builder, a: Value, b: Value) -> Value:
    joined = g.stock(a.expand_as(b), b.expand_as(a))
    return joined.shaped([None] * (joined.ndim + 1))


def _rolls_by_size(call: OperatorCall) -> bool:
    return not static(*call.shifts) or (call.input.is_complex() and not static(*call.input.shape))


@translation("roll", when=_rolls_by_size, numbers="both")
def roll_by_size(g: Builder, x: Value, shifts: Sequence[Size], dims: Sequence[int]) -> Value:
    """Stock needs the shift to be a constant, which that of `fftshift` isn't."""
    rank = g.call.input.ndim
    y = x if dims else x.flatten(0, rank - 1)
    for shift, dim in zip(shifts, [dim % rank for dim in dims] or [0], strict=True):
        cut = -shift % maximum(y.size(dim), 1)
        y = cat([y.slice(dim, cut), y.slice(dim, 0, cut)], dim)
    return y if dims else y.reshape(*x.shape)


def _splits_by_size(call: OperatorCall) -> bool:
    return not static(call.split_size) or bool(call.input.is_complex())


@translation("split.Tensor unsafe_split.Tensor", when=_splits_by_size, numbers="both")
def split_by_size(g: Builder, x: Value, size: Size, dim: int) -> list[Value]:
    """`chunk` of a dynamic axis comes here. The exporter's optimizer fails on stock's form."""
    dim %= g.call.input.ndim
    return [x.slice(dim, k * size, (k + 1) * size) for k in range(len(g.results))]


@translation("repeat_interleave.self_int", when=lambda call: not static(call.repeats))
def repeat_by_size(g: Builder, x: Value, repeats: Size, dim: int | None, **_: Any) -> Value:
    x, dim = (x.flatten(), 0) if dim is None else (x, dim)
    return x.take(dim, arange(x.size(dim) * repeats) / repeats)


@capture("torch.Tensor.unfold")
def windows_of_dynamic_size(origin: Any, x: Any, dimension: int, size: Any, step: Any) -> Any:
    if not is_traced(size, step):
        return NotImplemented
    dim, count = dimension % x.ndim, fixed_if_constant((x.shape[dimension] - size) // step + 1)
    index = (torch.arange(count) * step).unsqueeze(1) + torch.arange(size)
    return x[(slice(None),) * dim + (index,)].movedim(dim + 1, -1)


@capture("torch.Tensor.fill_diagonal_", ir="onnx")
def fill_diagonal_by_mask(origin: Any, x: Any, fill_value: Any, wrap: bool = False) -> Any:
    """PyTorch's own writes through strides, which ONNX doesn't have."""
    if wrap or x.ndim != 2 or not is_traced(x):
        return NotImplemented
    rows, columns = (torch.arange(n, device=x.device) for n in x.shape)
    return x.masked_fill_(rows.unsqueeze(1) == columns, fill_value)
