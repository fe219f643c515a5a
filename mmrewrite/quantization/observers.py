"""Summaries of the values that pass a quantizer, in memory that doesn't grow with their number."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from mmrewrite.errors import ConfigError, did_you_mean

METHODS = ("max", "percentile", "mse")
_BINS = 4096
_CAUTION = 6  # standard errors
_MOST_COUNTED = 2**17  # of a larger tensor, evenly spaced values stand for the rest
_LARGEST = 1e30  # beyond this a value stands for infinity, as in an attention mask


@dataclass(frozen=True)
class Method:
    """How a range is chosen: all of it, most of it, or the part with the least squared error."""

    name: str = "mse"
    percentile: float = 99.99

    def __post_init__(self) -> None:
        if self.name not in METHODS:
            hint = did_you_mean(self.name, METHODS) or f" Use {', '.join(METHODS)}."
            raise ConfigError(f"There is no calibration method {self.name!r}.{hint}")
        if not isinstance(self.percentile, (int, float)) or not 50 < self.percentile <= 100:
            raise ConfigError(f"percentile is above 50 and at most 100, not {self.percentile!r}.")


class Observer:
    """A histogram of all the values, and the extremes and mean of each channel along `axis`."""

    def __init__(self, axis: int | None = None):
        self.axis = axis
        self.low, self.high, self.bounded = 0.0, 0.0, True
        self.counts, self.reach = torch.zeros(_BINS, dtype=torch.float64), 0.0
        self.channel_low = self.channel_high = self.channel_sum = torch.zeros(())
        self.rows = 0
        self.peaks = (0, 0.0, 0.0)  # of each call's largest magnitude: count, sum, sum of squares
        self.bounds = (-math.inf, math.inf)  # what the tensor is known to stay within

    @property
    def usable(self) -> bool:
        return self.rows > 0 and self.bounded

    @property
    def channel_mean(self) -> torch.Tensor:
        return self.channel_sum / self.rows

    def add(self, x: torch.Tensor) -> None:
        x = x.detach().float()
        if not x.numel():
            return
        axis = None if self.axis is None else self.axis % x.dim()
        rest = [dim for dim in range(x.dim()) if dim != axis]
        lows, highs, sums = (x.amin(rest), x.amax(rest), x.sum(rest)) if rest else (x, x, x)
        low, high = lows.min().item(), highs.max().item()
        if not -_LARGEST < low <= high < _LARGEST:
            self.bounded = False
            return
        self.channel_low = torch.minimum(lows, self.channel_low)
        self.channel_high = torch.maximum(highs, self.channel_high)
        self.channel_sum = sums + self.channel_sum
        self.rows += x.numel() // lows.numel()
        self.low, self.high = min(low, self.low), max(high, self.high)
        calls, total, squares = self.peaks
        self.peaks = calls + 1, total + max(-low, high), squares + max(-low, high) ** 2
        if low or high:
            self._widen(max(-low, high, 1 / _LARGEST))
            self._count(x.reshape(-1))

    def _count(self, values: torch.Tensor) -> None:
        stride = -(-len(values) // _MOST_COUNTED)
        while math.gcd(stride, len(values)) > 1:  # or it would keep to some of the channels
            stride += 1
        part = values[::stride].cpu().contiguous()
        self.counts += torch.histc(part, _BINS, -self.reach, self.reach) * stride
        self.counts[_BINS // 2] -= (part == 0).sum() * stride  # zero is exact on every grid

    def _widen(self, magnitude: float) -> None:
        """The histogram covers -reach to reach. Doubling that merges bins in pairs, exactly."""
        self.reach = self.reach or 2.0 ** math.ceil(math.log2(magnitude))
        while self.reach < magnitude:
            merged = self.counts.view(-1, 2).sum(1)
            self.counts = torch.nn.functional.pad(merged, (_BINS // 4, _BINS // 4))
            self.reach *= 2

    def range(self, method: Method, symmetric: bool) -> tuple[float, float]:
        if method.name == "max" or not self.reach:
            return self.low, self.high
        edges = torch.linspace(-self.reach, self.reach, _BINS + 1, dtype=torch.float64)
        if method.name == "percentile":
            return self._percentile(edges, method.percentile)
        low, high = self._least_error((edges[1:] + edges[:-1]) / 2, symmetric)
        return max(low * self.headroom, self.bounds[0]), min(high * self.headroom, self.bounds[1])

    @property
    def headroom(self) -> float:
        """Unseen inputs go further than the samples did, more so if those are few and unalike."""
        calls, total, squares = self.peaks
        variation = math.sqrt(max(calls * squares / total**2 - 1, 0)) if total else 0
        return min(1 + _CAUTION * variation / math.sqrt(calls), 2)

    def _percentile(self, edges: torch.Tensor, percentile: float) -> tuple[float, float]:
        spare = self.counts.sum() * (1 - percentile / 100)
        below = int((self.counts.cumsum(0) <= spare).sum())
        above = int((self.counts.flip(0).cumsum(0) <= spare).sum())
        return max(edges[below].item(), self.low), min(edges[_BINS - above].item(), self.high)

    def _least_error(self, centres: torch.Tensor, symmetric: bool) -> tuple[float, float]:
        """A value inside the range errs by step ** 2 / 12, and one outside by its distance."""
        shares = torch.linspace(1, 0.02, 99, dtype=torch.float64)[:, None]
        largest = max(-self.low, self.high)
        lows, highs = (-largest, largest) if symmetric else (self.low, self.high)
        low, high = shares * lows, shares * highs
        under = (low - centres).clamp(min=0).square() @ self.counts
        over = (centres - high).clamp(min=0).square() @ self.counts
        error = under[:, None] + over + ((high.T - low) / 255).square() / 12 * self.counts.sum()
        if symmetric:
            row = column = int(error.diagonal().argmin())
        else:
            row, column = divmod(int(error.argmin()), len(shares))
        return low[row].item(), high[column].item()
