"""The backward operators of convolutions and pools, for a model that takes gradients."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import aten, decomposition, per_axis

F = torch.nn.functional
Ints = Sequence[int]


def _cut(x: Tensor, starts: Ints, sizes: Ints) -> Tensor:
    """Take `sizes` elements from `starts` on, along the last axes."""
    for dim, start, size in zip(range(-len(sizes), 0), starts, sizes, strict=True):
        x = x.index_select(dim, torch.arange(size, device=x.device) + start)
    return x


def _spread(
    slope: Tensor,
    weight: Tensor,
    sizes: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Tensor:
    """The transposed convolution, onto an input whose last elements the stride may have skipped."""
    zeros = [0] * len(sizes)
    margins = [d * (k - 1) - p for d, k, p in zip(dilation, weight.shape[2:], padding, strict=True)]
    if set(stride) == {1} and min(margins) >= 0:  # then it is a convolution by the mirrored kernel
        mirrored = weight.flip(list(range(2, weight.ndim))).unflatten(0, (groups, -1))
        mirrored = mirrored.transpose(1, 2).flatten(0, 1)
        return aten.convolution(
            slope, mirrored, None, stride, margins, dilation, False, zeros, groups
        )
    whole = aten.convolution(slope, weight, None, stride, zeros, dilation, True, zeros, groups)
    return _cut(F.pad(whole, [n for step in stride[::-1] for n in (0, step - 1)]), padding, sizes)


def _weight_slope(
    x: Tensor, slope: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Tensor:
    """One product for each place in the kernel: of the slope with the inputs that it met there."""
    x, taps = F.pad(x, [n for n in padding[::-1] for _ in range(2)]), []
    rows = slope.flatten(2).unflatten(1, (groups, -1))
    for place in itertools.product(*map(range, kernel)):
        met = x
        for axis, (k, step, gap) in enumerate(zip(place, stride, dilation, strict=True), 2):
            index = torch.arange(slope.shape[axis], device=x.device) * step + k * gap
            met = met.index_select(axis, index)
        taps.append((rows @ met.flatten(2).unflatten(1, (groups, -1)).mT).sum(0).flatten(0, 1))
    return torch.stack(taps, -1).unflatten(-1, kernel)


@decomposition("convolution_backward", numbers="real")
def convolution_slopes(
    call: OperatorCall,
    slope: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """A convolution and its transpose are each other's gradient."""
    sizes, zeros = x.shape[2:], [0] * (x.ndim - 2)
    count = len(sizes)
    steps = per_axis(stride, count), per_axis(padding, count), per_axis(dilation, count)
    by_input = by_weight = None
    if wanted[0] and transposed:
        by_input = aten.convolution(slope, weight, None, *steps, False, zeros, groups)
        by_input = _cut(by_input, zeros, sizes)
    elif wanted[0]:
        by_input = _spread(slope, weight, sizes, *steps, groups)
    if wanted[1]:
        pair = (slope, x) if transposed else (x, slope)
        by_weight = _weight_slope(*pair, weight.shape[2:], *steps, groups)
    return by_input, by_weight, slope.sum([0, *range(2, x.ndim)]) if wanted[2] else None


def _axes(call: OperatorCall) -> int:
    """The 2 of `max_pool2d`."""
    return next(int(letter) for letter in call.op.name() if letter.isdigit())


@decomposition(
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward "
    "adaptive_max_pool2d_backward adaptive_max_pool3d_backward"
)
def slope_to_winners(call: OperatorCall, slope: Tensor, x: Tensor, *_: object) -> Tensor:
    zeros, index, slope = (
        t.flatten(-_axes(call)) for t in (torch.zeros_like(x), call.indices, slope)
    )
    return zeros.scatter_add(-1, index, slope).reshape(x.shape)


def _transposed(slope: Tensor, sizes: Ints, along: Callable[[Tensor, int], Tensor]) -> Tensor:
    """The gradient of a linear map that treats each of the last axes on its own.

    `along(lines, axis)` applies it to a [n, 1, n] identity, and so gives that axis's matrix.
    """
    for axis, size in enumerate(sizes):
        dim, steps = axis - len(sizes), torch.arange(size, device=slope.device)
        matrix = along((steps.view(-1, 1, 1) == steps).to(slope.dtype), axis).flatten(1)
        slope = (slope.movedim(dim, -1) @ matrix.mT).movedim(-1, dim)
    return slope


@decomposition("avg_pool2d_backward avg_pool3d_backward", when=lambda c: not c.divisor_override)
def slope_over_windows(
    call: OperatorCall,
    slope: Tensor,
    x: Tensor,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    *options: bool,
) -> Tensor:
    count = _axes(call)
    windows = list(
        zip(*(per_axis(n, count) for n in (kernel, stride or kernel, padding)), strict=True)
    )

    def pool(lines: Tensor, axis: int) -> Tensor:
        return F.avg_pool1d(lines, *windows[axis], *options[:2])

    return _transposed(slope, x.shape[-count:], pool)


@decomposition("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def slope_over_bins(call: OperatorCall, slope: Tensor, x: Tensor) -> Tensor:
    count = _axes(call)

    def pool(lines: Tensor, axis: int) -> Tensor:
        return F.adaptive_avg_pool2d(lines.unsqueeze(1), (1, slope.shape[axis - count]))

    return _transposed(slope, x.shape[-count:], pool)
