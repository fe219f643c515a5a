"""3-D `grid_sample` as gathers, for the backends whose GridSample takes only images."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import NamedTuple

from mmrewrite.onnx.builder import Builder, Size, Value, constant, maximum, where
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import clamp, translation

_NEAREST, _ZEROS, _REFLECTION = 1, 0, 2  # torch's numbers for a mode, and for two paddings


class _Tap(NamedTuple):
    """A voxel's place along one axis for each point, which is 0 where it is not `inside`."""

    place: Value
    inside: Value
    weight: Value | float


def _is_volume(call: OperatorCall) -> bool:
    return bool(call.input.ndim == 5)


@translation("grid_sampler_3d grid_sampler", backend="openvino", when=_is_volume)
@translation("grid_sampler_3d grid_sampler", backend="tensorrt", when=_is_volume)
def sample_volume_by_gathers(
    g: Builder, x: Value, grid: Value, mode: int, padding: int, corners: bool
) -> Value:
    """Add up the eight voxels round each point by their weights, or take the nearest."""
    batch, channels, *sizes = x.shape
    points, voxels = grid.flatten(1, 3).unsqueeze(1), x.flatten(2)
    axes = (
        _taps(_position(points.take(3, 2 - axis), size, padding, corners), size, mode)
        for axis, size in enumerate(sizes)
    )
    terms = []
    for z, y, w in itertools.product(*axes):
        index = (z.place * sizes[1] + y.place) * sizes[2] + w.place
        term = voxels.gather(2, index.expand(1, channels, 1)) * (z.weight * y.weight * w.weight)
        terms.append(where(z.inside & y.inside & w.inside, term, 0))
    total: Value = functools.reduce(operator.add, terms)
    return total.reshape(batch, channels, *grid.shape[1:4])


def _position(point: Value, size: Size, padding: int, corners: bool) -> Value:
    """Turn a coordinate from -1 to 1 into one in voxels, and apply the padding."""
    n = constant(size, point.dtype)
    position: Value = (point + 1) / 2 * (n - 1) if corners else ((point + 1) * n - 1) / 2
    if padding == _REFLECTION:
        start, span = (0, maximum(n - 1, 1)) if corners else (-0.5, n)
        away = (position - start).abs()
        position = span - (away - 2 * span * (away / (2 * span)).floor() - span).abs() + start
    return position if padding == _ZEROS else clamp(position, 0, n - 1)


def _taps(position: Value, size: Size, mode: int) -> list[_Tap]:
    def tap(place: Value, weight: Value | float) -> _Tap:
        inside = (place >= 0) & (place < constant(size, place.dtype))
        return _Tap(where(inside, place, 0).long(), inside, weight)

    if mode == _NEAREST:
        return [tap(position.round(), 1.0)]
    low = position.floor()
    return [tap(low, low + 1 - position), tap(low + 1, position - low)]
