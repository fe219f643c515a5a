"""Writing and reducing through indices and masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from mmrewrite.onnx.builder import (
    Builder,
    Size,
    Value,
    arange,
    constant,
    full,
    maximum,
    minimum,
    where,
)
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import (
    INF,
    NAN,
    along,
    at_least_1d,
    decomposition,
    decomposition_elsewhere,
    is_dynamic,
    same_shape,
    translation,
    translation_elsewhere,
)
from mmrewrite.rules.operators.counting import repeated_positions
from mmrewrite.torch_compat.decomposing import largest_size

_MODES = {
    "sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul",
    "amax": "max", "max": "max", "amin": "min", "min": "min", "none": "none",
}  # fmt: skip
_COMBINE = {"amax": torch.maximum, "amin": torch.minimum, "prod": torch.mul}


def _neutral(mode: str, dtype: torch.dtype) -> Any:
    if mode not in ("max", "min"):
        return int(mode == "mul")
    if dtype.is_floating_point:
        return -INF if mode == "max" else INF
    return torch.iinfo(dtype).min if mode == "max" else torch.iinfo(dtype).max


def scattered(x: Value, dim: int, index: Value, source: Value, reduce: str, keep: bool) -> Value:
    """`scatter_reduce`. Unless `keep`, what is written to doesn't take part."""
    x, index, mode = at_least_1d(x), at_least_1d(index).long(), _MODES[reduce]
    x = x.to(torch.int32) if x.dtype is torch.bool and mode != "none" else x
    x = x.to(torch.float32) if x.dtype.is_floating_point and x.dtype.itemsize < 4 else x
    start = x if keep else x.scatter(dim, index, _neutral(mode, x.dtype))
    result = start.scatter(dim, index, source, mode)
    if mode in ("max", "min") and x.dtype.is_floating_point:
        nans = start.isnan().to(torch.int32).scatter(dim, index, source.isnan(), "add")
        return where(nans > 0, NAN, result)
    if reduce != "mean":
        return result
    counts = constant(1).expand_as(x)
    counts = (counts if keep else counts.scatter(dim, index, 0)).scatter(dim, index, 1, "add")
    return result / counts.to(x.dtype) if x.dtype.is_floating_point else result // counts


def _cut(source: Any, index: Value, dtype: torch.dtype) -> Value:
    """torch lets the source be larger than the index; ONNX doesn't."""
    source = constant(source, dtype)
    for dim in range(min(source.ndim, index.ndim)):
        if source.dims[dim] is None or source.dims[dim] != index.dims[dim]:
            source = source.slice(dim, 0, index.size(dim))
    return source.expand_as(at_least_1d(index))


def _is_irregular(call: OperatorCall) -> bool:
    source = call.arguments.get("src", call.index)
    ranks = (call.input.ndim, call.index.ndim)
    return 0 in ranks or not same_shape(source, call.index) or call.input.dtype is torch.bool


def _is_beyond_stock(call: OperatorCall) -> bool:
    extreme = call.reduce in ("amax", "amin") and call.input.is_floating_point()
    return call.reduce == "mean" or extreme or _is_irregular(call)


def _is_plain_reduction(call: OperatorCall) -> bool:
    return call.include_self and call.reduce in _COMBINE and not _is_irregular(call)


@decomposition_elsewhere("scatter_reduce.two", when=_is_plain_reduction)
def reduce_sorted_runs(
    call: OperatorCall,
    x: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    source: torch.Tensor,
    reduce: str,
) -> Any:
    """Sort by index, combine each run in log n passes, and write only the last of each run."""
    most, n, combine = largest_size(index.shape[dim]), index.shape[dim], _COMBINE[reduce]
    if most is None:
        return NotImplemented
    x, source = x.movedim(dim, -1), source.movedim(dim, -1)
    index, order = index.movedim(dim, -1).sort()
    source, places = source.gather(-1, order), torch.arange(n, device=x.device)
    for step in range(max(most - 1, 0).bit_length()):
        earlier = (places - 2**step).clamp(min=0)
        joins = (index.index_select(-1, earlier) == index) & (places >= 2**step)
        source = torch.where(joins, combine(source, source.index_select(-1, earlier)), source)
    is_last = index != torch.constant_pad_nd(index, [0, 1], -1)[..., 1:]
    source = combine(source, x.gather(-1, index))
    spare = torch.constant_pad_nd(x, [0, 1])
    spare = spare.scatter(-1, torch.where(is_last, index, x.shape[-1]), source)
    return spare[..., :-1].movedim(-1, dim)


@translation_elsewhere("scatter_reduce.two")
@translation("scatter.reduce scatter.value_reduce")
@translation("scatter.src scatter.value scatter_add", when=_is_irregular)
@translation("scatter_reduce.two", when=_is_beyond_stock, ir="onnx")
def scatter_any(
    g: Builder,
    x: Value,
    dim: int,
    index: Value,
    source: Any,
    reduce: str = "none",
    include_self: bool = True,
) -> Value:
    """Stock turns a mean into an overwrite."""
    if 0 in index.dims:
        return x
    reduce = "add" if "scatter_add" in g.call.op.name() else reduce
    return scattered(x, dim, index, _cut(source, index, x.dtype), reduce, include_self)


@translation("index_reduce", shapes=lambda x, *_, **__: x.new_empty(x.shape))
def reduce_at_index(
    g: Builder, x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool
) -> Value:
    source = at_least_1d(source)
    index = along(index.flatten(), dim, source.ndim).expand_as(source)
    return scattered(x, dim, index, source, reduce, include_self)


@translation("put", shapes=lambda x, *_: x.new_empty(x.shape))
def put_flat(g: Builder, x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    reduce = "add" if accumulate else "none"
    return scattered(x.flatten(), 0, index.flatten(), source.flatten(), reduce, True).reshape(
        *x.shape
    )


def _segment_shapes(x: Any, _: str, lengths: Any, offsets: Any, axis: int, **__: Any) -> Any:
    count = offsets.shape[-1] - 1 if lengths is None else lengths.shape[-1]
    return x.new_empty(*x.shape[:axis], count, *x.shape[axis + 1 :])


def _has_one_row_of_segments(call: OperatorCall) -> bool:
    return bool(call.axis == 0 and call.indices is None)


@translation("segment_reduce", when=_has_one_row_of_segments, shapes=_segment_shapes)
def reduce_segments(
    g: Builder, x: Value, reduce: str, lengths: Any, offsets: Any, initial: Any, **_: Any
) -> Value:
    if lengths is None:
        lengths = offsets.slice(0, 1) - offsets.slice(0, 0, -1)
        x = x.slice(0, offsets.take(0, 0), offsets.take(0, -1))
    index = along(repeated_positions(g, lengths), 0, x.ndim).expand_as(x)
    fill = _neutral(_MODES[reduce], x.dtype) if initial is None else initial
    start = full([lengths.size(0), *x.shape[1:]], fill, x.dtype)
    result = scattered(start, 0, index, x, _MODES[reduce], True)
    counts = along(lengths.to(x.dtype), 0, x.ndim)
    if reduce != "mean":
        return result
    return result / (counts if initial is None else where(counts == 0, 1, counts))


def _by_axis(indices: Sequence[Value | None]) -> dict[int, Value]:
    """Give each indexed axis its integer positions. A mask has a row for each of its axes."""
    found, dim = {}, 0
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            rows = index.nonzero()
            found.update({dim + k: rows.take(0, k) for k in range(index.ndim)})
            dim += index.ndim
            continue
        if index is not None:
            found[dim] = index.long()
        dim += 1
    return found


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _mixes_masks(call: OperatorCall) -> bool:
    given = [index for index in call.indices if index is not None]
    several = len(call.indices) > 1 and any(map(_is_mask, given))
    return bool(given) and (several or (len(given) > 1 and is_dynamic(call)))


@translation("index_put.default _unsafe_index_put", when=_mixes_masks)
@translation("index_put.default _unsafe_index_put", "onnxruntime", when=lambda c: c.accumulate)
def put_at_indices(g: Builder, x: Value, indices: Any, values: Value, accumulate: bool) -> Value:
    """Bring the indexed axes to the front and merge them, so that one index picks a row.

    ONNX Runtime's ScatterND adds from several threads without a lock, so sums use ScatterElements.
    """
    found, shape = _by_axis(indices), x.shape
    dims, rest = list(found), [d for d in range(x.ndim) if d not in found]
    row = constant(0)
    for dim, index in found.items():
        row = row * shape[dim] + where(index < 0, index + shape[dim], index)
    before = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
    kept = [shape[d] for d in rest]
    target = [*kept[:before], *row.shape, *kept[before:]]
    values = values.to(x.dtype).expand(*target).reshape(*target)
    for axis in range(row.ndim):
        values = values.movedim(before + axis, axis)
    values, row = values.reshape(row.numel(), math.prod(kept)), row.flatten().unsqueeze(-1)
    table = x.permute(*dims, *rest).reshape(math.prod(shape[d] for d in dims), math.prod(kept))
    if accumulate:
        table = scattered(table, 0, row.expand_as(values), values, "add", True)
    else:
        table = g.op("ScatterND", table, row, values)
    order = [*dims, *rest]
    return table.reshape(*(shape[d] for d in order)).permute(*map(order.index, range(x.ndim)))


@translation("masked_select")
def select_masked(g: Builder, x: Value, mask: Value) -> Value:
    return g.op("Compress", x.expand_as(mask).flatten(), mask.expand_as(x).flatten(), axis=0)


@translation("nonzero_static")
def nonzero_padded(g: Builder, x: Value, size: Size, fill_value: int) -> Value:
    return x.nonzero().mT.pad(0, 0, size, fill_value).slice(0, 0, size)


def _plane_last(x: Value, first: int, second: int) -> list[int]:
    plane = x.axes([first, second])
    return [*(d for d in range(x.ndim) if d not in plane), *plane]


def _diagonal_places(matrices: Value, offset: int) -> Value:
    """The positions of a diagonal in the flattened matrix."""
    (rows, columns), down, right = matrices.shape[-2:], max(-offset, 0), max(offset, 0)
    count = maximum(minimum(rows - down, columns - right), 0)
    return arange(count) * (columns + 1) + (down * columns + right)


@translation("diagonal.default diagonal_copy")
def take_diagonal(g: Builder, x: Value, offset: int, first: int, second: int) -> Value:
    """Stock multiplies by a mask and sums, so an infinity beside the diagonal spoils it."""
    moved = x.permute(*_plane_last(x, first, second))
    return moved.flatten(-2).take(-1, _diagonal_places(moved, offset))


@translation("diagonal_scatter")
def put_diagonal(g: Builder, x: Value, source: Value, offset: int, first: int, second: int) -> Any:
    order = _plane_last(x, first, second)
    moved = x.permute(*order)
    flat = moved.flatten(-2).scatter(-1, _diagonal_places(moved, offset).expand_as(source), source)
    return flat.reshape(*moved.shape).permute(*map(order.index, range(x.ndim)))


@decomposition("take_along_dim", when=lambda c: c.dim is not None and is_dynamic(c), shapes=True)
def take_along_any_size(
    call: OperatorCall, x: torch.Tensor, index: torch.Tensor, dim: int
) -> torch.Tensor:
    """PyTorch's own broadcasts to the example's sizes."""
    dim %= x.ndim
    shape = list(
        torch.broadcast_shapes(*((*t.shape[:dim], 1, *t.shape[dim + 1 :]) for t in (x, index)))
    )
    shape[dim] = -1
    return x.expand(shape).gather(dim, index.expand(shape))
