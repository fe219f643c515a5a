"""Find the channels of a model's outputs that have a smaller scale than their neighbours.

A channel is one index of an axis whose size is the same in every sample. A detector's scores beside
its boxes have a scale of their own. A logit that happens to be near zero has not, nor has a ReLU
that seldom fires, so a channel counts as small only if chance doesn't explain it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mmrewrite.quantization.samples import outputs_in

MASKED = 1e30  # values from here up fill a mask
_RATIO = 4  # how many times smaller than its neighbours a small channel is, at least
_CHANCE = 0.02  # the probability below which chance is no explanation
_PROBABILITY_SLACK = 4  # a small probability's relative error is its logit's absolute error


class OutputAxis(NamedTuple):
    path: str
    rank: int
    dim: int


@dataclass(frozen=True, eq=False)
class Band:
    """Channels that are judged together: error = sqrt(sum of mean squared errors / `energy`)."""

    axis: OutputAxis
    indices: torch.Tensor
    energy: float

    def __str__(self) -> str:
        first = ", ".join(map(str, self.indices[:4].tolist()))
        more = f" and {len(self.indices) - 4} more" if len(self.indices) > 4 else ""
        word = "index" if len(self.indices) == 1 else "indices"
        return f"{output_name(self.axis.path)}, at {word} {first}{more} of axis {self.axis.dim}"


def output_name(path: str) -> str:
    return f"output {path}" if path else "the output"


def as_real(y: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(y.resolve_conj()) if y.is_complex() else y


def by_channel(y: torch.Tensor, dim: int) -> torch.Tensor:
    """Return `y` with a row for each index of `dim`."""
    return y.movedim(dim, 0).reshape(y.shape[dim], -1)


class Moments:
    """Running statistics of each channel of one axis."""

    def __init__(self, size: int):
        self.count = 0  # of one channel's values
        self.total, self.squares, self.nonzero, self.low, self.high = torch.zeros(
            5, size, dtype=torch.float64, device="cpu"
        )

    def add(self, rows: torch.Tensor) -> None:
        self.count += rows.shape[1]
        self.total += rows.sum(1)
        self.squares += rows.square().sum(1)
        self.nonzero += rows.count_nonzero(1)
        self.low, self.high = self.low.minimum(rows.amin(1)), self.high.maximum(rows.amax(1))

    @property
    def energy(self) -> torch.Tensor:
        """The mean square."""
        return self.squares / self.count

    @property
    def variance(self) -> torch.Tensor:
        variance = self.energy - (self.total / self.count).square()
        return variance.where(variance > 1e-12 * self.energy, 0)


class OutputStatistics:
    """The `Moments` of each axis of each float output, over the results that were added."""

    def __init__(self) -> None:
        self.axes: dict[OutputAxis, Moments] = {}
        self._varying: set[OutputAxis] = set()

    def add(self, result: Any) -> None:
        for path, output in outputs_in(result).items():
            y = as_real(output.detach())
            if not y.is_floating_point() or not y.numel():
                continue
            y = y.cpu().double()
            y = y.where(y.abs() < MASKED, 0)
            for dim in range(y.dim()):
                axis, rows = OutputAxis(path, y.dim(), dim), by_channel(y, dim)
                moments = self.axes.setdefault(axis, Moments(len(rows)))
                if axis in self._varying or len(moments.total) != len(rows):
                    self._varying.add(axis)
                    del self.axes[axis]
                else:
                    moments.add(rows)


class Channels:
    """The scales by which the channels of one axis are judged.

    `moments` are those of all samples, and `measured` those of the samples that errors come from.
    """

    def __init__(self, axis: OutputAxis, moments: Moments, measured: Moments):
        self.axis = axis
        self.bands: list[Band] = []
        size, energy = len(moments.energy), moments.energy.maximum(measured.energy)
        floor = energy.mean().repeat(size)
        # One channel of many errs more than their average does, and more so on few values.
        slack = 2 + math.sqrt(2 * math.log(size) / measured.count)
        among = moments.squares.nonzero().flatten()
        while len(among) > 1:
            small = _small_channels(moments, among)
            bounded = moments.low[among].min() >= 0 and moments.high[among].max() <= 1
            is_softmax = bounded and abs(moments.total[among].sum() / moments.count - 1) < 0.005
            if is_softmax or (bounded and len(small)):
                floor[among] = math.inf  # one probability alone may well double or halve
            elif len(small):
                floor[small] = energy[small].mean()
            if is_softmax or not len(small):  # a softmax's channels are shares of one whole
                break
            allowed = max(_PROBABILITY_SLACK if bounded else 1, math.log(size / len(small)) / 2.5)
            self.bands.append(Band(axis, small, float(energy[small].sum()) * allowed**2))
            among = small
        self._alone = (energy.maximum(floor) * slack**2).clamp(min=1e-300)

    def errors(self, squared: torch.Tensor) -> Iterator[tuple[float, Band]]:
        """Given each channel's mean squared error, judge each band and the worst single channel."""
        index = (squared / self._alone).argmax(0, keepdim=True)
        for band in (*self.bands, Band(self.axis, index, float(self._alone[index]))):
            yield math.sqrt(float(squared[band.indices].sum()) / band.energy), band


def _small_channels(moments: Moments, among: torch.Tensor) -> torch.Tensor:
    """Return those of the channels `among` that are too small for chance. None is all zeros."""
    squares, counts = moments.squares[among], moments.nonzero[among]
    sizes, order = (squares / counts / (squares.sum() / counts.sum())).sqrt().sort()
    among, counts, total = among[order], counts[order], len(among)
    below = sizes < 1 / _RATIO

    # A logit near zero still varies as much as the others do.
    variance = moments.variance[among]
    variation = (variance / variance.mean()).sqrt()
    quiet = below & (variation < 1 / _RATIO) & (variation ** (counts - 1) * total < _CHANCE)

    # The k-th smallest of m values of one scale is about k / m of that scale. A ReLU's channels
    # fade out gradually, and more of them are near zero.
    k = torch.arange(1, total + 1, device="cpu")
    rectified = moments.low.min() >= 0 and moments.nonzero.min() < moments.count
    least = k / (math.e * total) * _CHANCE ** (1 / k)
    too_many = below & (sizes < (least**2 if rectified else least))

    # For the same reason, a quiet channel that is never negative must stand apart from the rest.
    before_a_gap = quiet & (sizes.roll(-1) > _RATIO * sizes)
    last = (k * (too_many | before_a_gap)).max()
    return among[(k <= last) | (quiet & (moments.low[among] < 0))].sort().values
