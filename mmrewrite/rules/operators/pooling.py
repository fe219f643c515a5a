"""Adaptive pools at any size, and average pools whose divisor isn't ONNX's."""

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
    maximum,
    minimum,
    where,
)
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import (
    along,
    aten,
    capture,
    decomposition_elsewhere,
    per_axis,
    static,
    translation,
)
from mmrewrite.rules.operators.reductions import extreme
from mmrewrite.torch_compat.fake_kernels import is_traced


def _windows(n: Size, count: Size) -> tuple[Value, Value]:
    """Window i is [floor(i n / count), ceil((i + 1) n / count)), padded with its last element.

    Returns the positions, a row for each window, and which of them are not padding.
    """
    i = arange(count).unsqueeze(-1)
    divisor = maximum(count, 1)  # there may be no windows
    start, stop = i * n / divisor, ((i + 1) * n + (count - 1)) / divisor
    if static(n, count):
        longest = max((-(-(k + 1) * n // count) - k * n // count for k in range(count)), default=1)
    else:
        longest = maximum((stop - start).amax(), 1)
    index = start + arange(longest)
    return minimum(index, stop - 1), index < stop


def _is_uneven(call: OperatorCall) -> bool:
    """Whether the windows may differ in size, so that no plain pool will do."""
    wanted = call.output_size
    pairs = zip(call.input.shape[-len(wanted) :], wanted, strict=True)
    return any(not static(n, count) or not count or n % count for n, count in pairs)


def _pooled(x: torch.Tensor, wanted: Sequence[Any]) -> torch.Tensor:
    return x.new_empty(*x.shape[: -len(wanted)], *wanted)


def _is_uneven_mean(call: OperatorCall) -> bool:
    return _is_uneven(call) and not all(static(n) and n == 1 for n in call.output_size)


@translation(
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d",
    when=_is_uneven_mean,
    shapes=_pooled,
)
@translation("_adaptive_avg_pool3d", shapes=_pooled)
def adaptive_mean(g: Builder, x: Value, wanted: Sequence[Size]) -> Value:
    """Average one axis at a time. Stock keeps the windows of the example's size."""
    first, shape = x.ndim - len(wanted), x.shape
    for dim, count in enumerate(wanted, first):
        index, real = _windows(shape[dim], count)
        padded = x.pad(dim, 0, 1)  # a weight of 0 would turn an infinity into NaN
        total = padded.take(dim, where(real, index, shape[dim])).sum(dim + 1)
        x = total / along(real.to(x.dtype).sum(-1), dim, x.ndim)
    return x


def _pooled_with_indices(x: torch.Tensor, wanted: Sequence[Any]) -> Any:
    return _pooled(x, wanted), _pooled(x, wanted).long()


@torch.library.custom_op("mmrewrite::adaptive_max_pool", mutates_args=())
def _adaptive_max(x: torch.Tensor, output_size: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """aten's adaptive max pools take plain ints, which would fix a dynamic output size."""
    return getattr(torch.ops.aten, f"adaptive_max_pool{len(output_size)}d")(x, output_size)


_adaptive_max.register_fake(_pooled_with_indices)


@capture(
    " ".join(
        f"torch.nn.functional.adaptive_max_pool{rank}d{suffix}"
        for rank in (1, 2, 3)
        for suffix in ("", "_with_indices")
    ),
    ir="onnx",
)
def adaptive_max_to_dynamic_size(
    origin: Any, input: torch.Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    rank = int(next(c for c in origin.__name__ if c.isdigit()))
    wanted = zip(per_axis(output_size, rank), input.shape[-rank:], strict=True)
    sizes = [have if want is None else want for want, have in wanted]
    if not is_traced(sizes):
        return NotImplemented
    result = _adaptive_max(input, sizes)
    return result if return_indices or origin.__name__.endswith("indices") else result[0]


@translation(
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d mmrewrite::adaptive_max_pool",
    shapes=_pooled_with_indices,
)
def adaptive_max(g: Builder, x: Value, wanted: Sequence[Size]) -> Any:
    """Reduce the last axis first, so that a tie goes to the first element in memory."""
    first, shape = x.ndim - len(wanted), x.shape
    places = arange(math.prod(shape[first:])).reshape(*shape[first:]).expand_as(x)
    for dim in reversed(range(first, x.ndim)):
        index, _ = _windows(shape[dim], wanted[dim - first])
        x, best = extreme(g, x.take(dim, index), dim + 1, largest=True)
        x, places = x.squeeze(dim + 1), places.take(dim, index).gather(dim + 1, best)
        places = places.squeeze(dim + 1)
    return x, places


def _has_other_divisor(call: OperatorCall) -> bool:
    overridden = call.arguments.get("divisor_override") is not None
    return overridden or (call.ceil_mode and (call.count_include_pad or any(call.padding)))


@translation("avg_pool1d avg_pool2d avg_pool3d", when=_has_other_divisor)
def mean_by_divisor(
    g: Builder,
    x: Value,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Value:
    """Pad by hand, pool without padding, and rescale. Stock ignores `divisor_override`."""
    rank = int(g.call.op.name()[-2])
    kernel, stride, padding = (per_axis(v, rank) for v in (kernel, stride or kernel, padding))
    unbatched = x.ndim == rank + 1
    x = x.unsqueeze(0) if unbatched else x
    scale: Any = math.prod(kernel) / (divisor or 1)
    for dim, n, k, s, p in zip(range(2, x.ndim), x.shape[2:], kernel, stride, padding, strict=True):
        steps = (n + 2 * p - k + (s - 1) * ceil_mode) // s
        steps = minimum(steps, (n + p - 1) // s)  # no window starts in the padding at the end
        x = x.pad(dim, p, maximum(steps * s + k - n - p, 0))
        if not divisor:
            start = arange(steps + 1) * s - p
            low, high = (-p, n + p) if count_padding else (0, n)
            covered = minimum(start + k, high) - maximum(start, low)
            scale = scale / along(covered.to(x.dtype), dim, x.ndim)
    x = g.op("AveragePool", x, kernel_shape=kernel, strides=stride) * scale
    return x.squeeze(0) if unbatched else x


@decomposition_elsewhere("avg_pool3d")
def mean_by_planes(
    call: OperatorCall, x: torch.Tensor, kernel: Any, stride: Any, padding: Any, *rest: Any
) -> torch.Tensor:
    """Pool each plane, and then along the depth."""
    settings = [per_axis(values, 3) for values in (kernel, stride or kernel, padding)]
    planes = aten.avg_pool2d(x.flatten(0, -3)[None], *(each[1:] for each in settings), *rest)
    columns = planes.reshape(1, -1, x.shape[-3], math.prod(planes.shape[-2:]))
    along_depth = ([each[0], across] for each, across in zip(settings, (1, 1, 0), strict=True))
    pooled = aten.avg_pool2d(columns, *along_depth, *rest[:2], rest[2] and 1)
    return pooled.reshape(*x.shape[:-3], pooled.shape[-2], *planes.shape[-2:])


@decomposition_elsewhere("max_pool3d_with_indices")
def maximum_by_planes(
    call: OperatorCall,
    x: torch.Tensor,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Pool each plane, and then along the depth."""
    pool = aten.max_pool2d_with_indices
    settings = [per_axis(values, 3) for values in (kernel, stride or kernel, padding, dilation)]
    planes, within = pool(x.flatten(0, -3)[None], *(each[1:] for each in settings), ceil_mode)
    area = math.prod(planes.shape[-2:])
    along_depth = ([each[0], across] for each, across in zip(settings, (1, 1, 0, 1), strict=True))
    pooled, best = pool(planes.reshape(1, -1, x.shape[-3], area), *along_depth, ceil_mode)
    within = within.reshape(1, -1, x.shape[-3] * area).gather(2, best.flatten(2))
    index = best.flatten(2) // area * math.prod(x.shape[-2:]) + within
    shape = (*x.shape[:-3], pooled.shape[-2], *planes.shape[-2:])
    return pooled.reshape(shape), index.reshape(shape)
