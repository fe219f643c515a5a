"""Interpolation where ONNX's Resize samples other points than PyTorch, and 3-D grid sampling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from mmrewrite.capture.sizes.symbolic_math import INTEGERS, as_number, as_tensor
from mmrewrite.onnx.builder import (
    Builder,
    Size,
    Value,
    arange,
    constant,
    maximum,
    minimum,
    where,
)
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.arithmetic import two_product
from mmrewrite.rules.operators.common import (
    along,
    capture,
    decomposition,
    known,
    per_axis,
    static,
    translation,
    translation_elsewhere,
)
from mmrewrite.torch_compat.fake_kernels import is_traced

Taps = tuple[Value, Value]  # for each output, a row of input positions and a row of weights


def _geometry(arguments: dict[str, Any], rank: int) -> tuple[Sequence[Any] | None, list[Any]]:
    """Return the output sizes, if given, and the scale factor or None for each axis."""
    if "scale_factors" in arguments:
        return arguments["output_size"], list(arguments["scale_factors"] or [None] * rank)
    return arguments["output_size"], list(arguments.values())[-rank:]


def _step(n: Size, count: Size, factor: Any, corners: bool, dtype: Any) -> Value:
    """The distance between two outputs, measured in inputs."""
    if corners:
        return constant(n - 1, dtype) / constant(maximum(count - 1, 1), dtype)
    return (
        constant(n, dtype) / constant(count, dtype)
        if factor is None
        else constant(1 / factor, dtype)
    )


def _cubic(distance: Value, a: float) -> Value:
    inner = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    outer = (((distance - 5) * distance + 8) * distance - 4) * a
    return where(distance < 1, inner, where(distance < 2, outer, 0))


def _taps(n: Size, count: Size, step: Value, corners: bool, cubic: bool) -> Taps:
    i = arange(count).to(step.dtype).unsqueeze(-1)
    source = i * step if corners else (i + 0.5) * step - 0.5
    if not cubic:
        source = where(constant(n) == count, i, maximum(source, 0))
    index = source.floor() + constant([-1, 0, 1, 2] if cubic else [0, 1], step.dtype)
    distance = (index - source).abs()
    weights = _cubic(distance, -0.75) if cubic else 1 - distance
    return minimum(maximum(index.long(), 0), n - 1), weights


def _smoothing_taps(n: Size, count: Size, step: Value, cubic: bool) -> Taps:
    """The filter widens with the step, and is cut off and renormalised at the border."""
    width = maximum(step, 1)
    reach = width * (2 if cubic else 1)
    centre = ((arange(count).to(step.dtype) + 0.5) * step).unsqueeze(-1)
    index = maximum((centre - reach + 0.5).long(), 0) + arange(reach.ceil().long() * 2 + 1)
    distance = ((index.to(step.dtype) - centre + 0.5) / width).abs()
    weights = _cubic(distance, -0.5) if cubic else maximum(1 - distance, 0)
    weights = weights * (index < n).to(step.dtype)
    return minimum(index, n - 1), weights / weights.sum(-1, keepdim=True)


def _is_vectorized(example: torch.Tensor, counts: Sequence[Size]) -> Value:
    """Whether PyTorch's CPU takes its kernel for channels-last and small images."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(example.ndim)
    if layout and known(example.shape[1] > 3) and known(example.stride(1) == 1):
        return constant(True)
    return constant(sum(counts)) <= 128 if example.ndim == 4 else constant(False)


def _nearest(n: Size, count: Size, step: Value, exact: bool, vectorized: Value) -> Value:
    """The input of each output. PyTorch's two kernels round differently, and each is followed."""
    i = arange(count)
    if exact:
        centre, error = two_product(i.to(step.dtype) + 0.5, step)
        fused = (centre - 0.5) + error + 0.5  # the other kernel has a fused multiply-add
        return minimum(where(vectorized, centre, fused).long(), n - 1)
    index = minimum((i.to(step.dtype) * step).long(), n - 1)
    whole = where(constant(count) == n, i, where(constant(count) == 2 * n, i / 2, index))
    return where(vectorized, whole, index)


def _resize_agrees(name: str, n: Any, count: Any, factor: float | None, by_factor: bool) -> bool:
    """Whether stock's Resize is right along one axis. It works from float32 factors or sizes."""
    if factor is None:
        if "nearest" not in name:
            return True
        if not static(n, count):
            return False
        i, n, count = np.arange(count, dtype=np.float32), np.float32(n), np.float32(count)
        return bool(np.array_equal(np.floor(i * (n / count)), np.floor(i / (count / n))))
    if float(factor).is_integer() and ("nearest" not in name or factor <= 8):
        return True
    halves = float(1 / factor).is_integer() and int(1 / factor).bit_count() == 1
    return halves and (by_factor or (static(n) and (n * factor).is_integer()))


def _needs_own_taps(call: OperatorCall) -> bool:
    name, rank = call.op.name(), call.input.ndim - 2
    if "exact" in name or ("_aa" in name and call.align_corners):
        return True
    if "nearest" in name and call.input.dtype is torch.float64:
        return True
    counts, factors = _geometry(call.arguments, rank)
    axes = zip(call.input.shape[2:], counts or [None] * rank, factors, strict=True)
    return not all(_resize_agrees(name, *axis, name.endswith(".vec")) for axis in axes)


@translation(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d.default "
    "upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d "
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d "
    "_upsample_bilinear2d_aa.default _upsample_bicubic2d_aa.default",
    when=_needs_own_taps,
)
@translation_elsewhere("_upsample_bilinear2d_aa.default _upsample_bicubic2d_aa.default")
def resample(g: Builder, x: Value, *args: Any) -> Value:
    """Gather and weigh the inputs of each output, one axis at a time, by PyTorch's formulas."""
    name, arguments = g.call.op.name(), dict(zip(g.call.arguments, (x, *args), strict=True))
    counts, factors = _geometry(arguments, x.ndim - 2)
    counts = counts or [
        int(n * factor) if static(n) else (n * float(factor)).long()
        for n, factor in zip(x.shape[2:], factors, strict=True)
    ]
    return _resampled(g, x, name, counts, factors, bool(arguments.get("align_corners")))


def _resampled(
    g: Builder, x: Value, name: str, counts: Sequence[Size], factors: Sequence[Any], corners: bool
) -> Value:
    """`name` tells the kernel: it may hold "nearest", "exact", "cubic" and "_aa"."""
    shape, dtype = x.shape, torch.float64 if x.dtype is torch.float64 else torch.float32
    for dim in range(2, x.ndim):
        n, count, factor = shape[dim], counts[dim - 2], factors[dim - 2]
        step = _step(n, count, factor, corners, torch.float32 if "nearest" in name else dtype)
        if "nearest" in name:
            vectorized = _is_vectorized(g.call.input, counts)
            index = _nearest(n, count, step, "exact" in name, vectorized)
            if dtype is torch.float64:  # the plain kernel then rounds only the product to float32
                centre = arange(count).double() + 0.5 * ("exact" in name)
                place = (centre * _step(n, count, factor, corners, dtype)).to(torch.float32)
                index = where(vectorized, index, minimum(place.long(), n - 1))
            x = x.take(dim, index)
            continue
        if "_aa" in name:
            index, weights = _smoothing_taps(n, count, step, "cubic" in name)
        else:
            index, weights = _taps(n, count, step, corners, "cubic" in name)
        x = (x.to(dtype).take(dim, index) * along(weights, dim, x.ndim)).sum(dim + 1)
    if x.dtype.is_floating_point and not g.dtype.is_floating_point:
        return minimum(maximum(x.round(), 0), 255)
    return x


@torch.library.custom_op("mmrewrite::resize_by", mutates_args=())
def _resize_by(
    input: torch.Tensor, counts: list[int], factors: torch.Tensor, mode: str, antialias: bool
) -> torch.Tensor:
    """aten's kernels take plain factors, which would fix those that follow a size."""
    return F.interpolate(input, None, factors.tolist(), mode, antialias=antialias)


_resize_by.register_fake(lambda x, counts, *_: x.new_empty(*x.shape[:2], *counts))


@capture("torch.nn.functional.interpolate", ir="onnx")
def scale_factor_of_size(
    origin: Any,
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Points lie 1 / factor apart, unless the corners are aligned or the factor is recomputed."""
    if size is not None or not is_traced(scale_factor) or mode == "lanczos":
        return NotImplemented
    factors = [as_number(factor) for factor in per_axis(scale_factor, input.ndim - 2)]
    counts = [torch.sym_int(n * k) for n, k in zip(input.shape[2:], factors, strict=True)]
    is_whole = all(isinstance(factor, INTEGERS) for factor in factors)
    if align_corners or recompute_scale_factor or mode == "area" or is_whole:
        return origin(input, counts, None, mode, align_corners, antialias=antialias)
    return _resize_by(input, counts, torch.stack([*map(as_tensor, factors)]), mode, antialias)


@capture("torch.nn.Upsample.__init__", ir="onnx")
def upsample_made_in_forward(
    origin: Any, self: Any, size: Any = None, scale_factor: Any = None, *args: Any, **named: Any
) -> Any:
    """The layer would make a plain float of its factor."""
    if not is_traced(scale_factor):
        return NotImplemented
    origin(self, size, None, *args, **named)
    self.scale_factor = scale_factor
    return None


@translation("mmrewrite::resize_by")
def resample_by_computed_factors(
    g: Builder, x: Value, counts: Sequence[Size], factors: Value, mode: str, antialias: bool
) -> Value:
    each = [factors.take(0, axis) for axis in range(len(counts))]
    return _resampled(g, x, mode + "_aa" * antialias, counts, each, corners=False)


@translation("grid_sampler_3d grid_sampler", when=lambda call: call.input.ndim == 5)
def sample_volume(g: Builder, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Any:
    return g.op(
        "GridSample",
        x,
        grid,
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=corners,
        version=20,
    )


@decomposition("affine_grid_generator", when=lambda call: not static(*call.size[2:]), shapes=True)
def affine_grid_any_size(
    call: OperatorCall, theta: torch.Tensor, size: Sequence[Any], corners: bool
) -> Any:
    """Add up a term for each axis. PyTorch's own builds its base grid at the example's size."""
    rank = len(size) - 2
    theta = theta.reshape(theta.shape[0], *[1] * rank, rank, rank + 1)
    grid = theta[..., rank]
    for axis, n in enumerate(reversed(size[2:])):
        steps = 2 * torch.arange(n, device=theta.device) - (n - 1)
        places = steps.to(theta.dtype) / (torch.sym_max(n - 1, 1) if corners else n)
        grid = grid + theta[..., axis] * places.reshape(n, *[1] * (axis + 1))
    return grid
