"""How far the quantized model is from the float one, on samples that calibration didn't see."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from mmrewrite.capture.structure import tensors_in
from mmrewrite.errors import ConfigError
from mmrewrite.quantization.channels import (
    MASKED,
    Band,
    Channels,
    OutputAxis,
    OutputStatistics,
    as_real,
    by_channel,
    output_name,
)
from mmrewrite.quantization.errors import CalibrationError
from mmrewrite.quantization.samples import Sample, outputs_in

Metric = Callable[[Any, Any], float]

_OFFSET_LIMIT = 3  # in standard deviations
_FEWEST_FOR_SPREAD = 8


class Measurement(NamedTuple):
    """An error, and where it was found. `band` is None if that is a whole output."""

    error: float
    where: str = ""
    band: Band | None = None


def spread(y: torch.Tensor) -> float:
    """The sum of squares that an error is relative to.

    Logits often share a large offset, which would hide an error that reorders them. So the values'
    root mean square counts for at most three of their standard deviations.
    """
    y = y.double()
    whole = y.square().sum().item()
    varying = (y - y.mean()).square().sum().item() if y.numel() >= _FEWEST_FOR_SPREAD else 0
    return min(whole, _OFFSET_LIMIT**2 * varying) or whole


def relative_error(
    expected: Sequence[Any], actual: Sequence[Any], channels: Sequence[Channels] = ()
) -> Measurement:
    """Return the worst |actual - expected| / |expected| of any output, or of any of `channels`.

    It is taken over all samples. For integers it is the share that differs. A result of another
    shape counts as all zeros.
    """
    pairs: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
    for ours, theirs in zip(expected, actual, strict=True):
        others = outputs_in(theirs)
        for path, tensor in outputs_in(ours).items():
            other = others.get(path)
            if other is None or other.shape != tensor.shape:
                other = torch.zeros_like(tensor)
            pairs[path].append((as_real(tensor), as_real(other)))
    found = [
        Measurement(_error(each), f"{output_name(path)} as a whole") for path, each in pairs.items()
    ]
    for each in channels:
        errors = each.errors(_squared_errors(pairs[each.axis.path], each.axis))
        found += [Measurement(error, str(band), band) for error, band in errors]
    found = [m._replace(error=math.inf) if math.isnan(m.error) else m for m in found]
    return max(found, key=lambda measurement: measurement.error, default=Measurement(0.0))


def _error(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> float:
    expected, actual = (torch.cat([y.flatten() for y in side]) for side in zip(*pairs, strict=True))
    if not expected.is_floating_point():
        return float((expected != actual).sum()) / max(expected.numel(), 1)
    real = expected.abs() < MASKED
    expected, actual = expected[real].double(), actual[real].double()
    return math.sqrt((actual - expected).square().sum().item() / (spread(expected) or 1e-30))


def _squared_errors(
    pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], axis: OutputAxis
) -> torch.Tensor:
    """Return the mean squared error of each channel of `axis`."""
    sums, count = [], 0
    for expected, actual in pairs:
        if expected.dim() == axis.rank and expected.numel():
            change = (actual.double() - expected).where(expected.abs() < MASKED, 0)
            sums.append(by_channel(change, axis.dim).square().sum(1).cpu())
            count += expected.numel() // expected.shape[axis.dim]
    return torch.stack(sums).sum(0) / count


def same_top_class(expected: Sequence[Any], actual: Iterable[Any]) -> tuple[int, int] | None:
    """If the first output is a table of scores, count the rows that keep their best, and all."""
    same = rows = 0
    for results in zip(expected, actual, strict=True):
        ours, theirs = ([*tensors_in(result), torch.zeros(0)][0] for result in results)
        is_table = ours.dim() == 2 and ours.shape[1] > 1 and ours.is_floating_point()
        if not is_table or ours.shape != theirs.shape:
            return None
        same, rows = same + int((ours.argmax(1) == theirs.argmax(1)).sum()), rows + len(ours)
    return same, rows


class Evaluator:
    """Holds the float model's results, and measures another model against them.

    With the `statistics` of the float model's outputs on the calibration samples, each channel is
    judged by its own scale too. `last` is the latest measurement. `expected` are the float
    model's results, if not all of each is wanted.
    """

    def __init__(
        self,
        reference: nn.Module,
        samples: Sequence[Sample],
        metric: Metric | None,
        statistics: OutputStatistics | None = None,
        expected: Iterable[Any] | None = None,
    ):
        self.samples, self.metric, self.last = samples, metric, Measurement(0.0)
        self.expected = list(expected or self.results(reference))
        for sample, result in zip(samples, self.expected, strict=True):
            if any(tensor.isnan().any() for tensor in tensors_in(result)):
                raise CalibrationError(
                    f"Calibration {sample.name} leads to NaN or infinity in the float model. "
                    "Check its preprocessing, or leave it out."
                )
        self.channels = self._channels(statistics) if statistics and not metric else []

    def require_outputs(self) -> None:
        """Raise if there is nothing to measure, which would read as an error of zero."""
        outputs = [y for result in self.expected for y in outputs_in(result).values()]
        if self.metric is None and not any(y.numel() for y in outputs):
            held = "only empty tensors" if outputs else "no tensor that can be found"
            raise ConfigError(
                f"Quantization's error can't be measured: the model returns a "
                f"{type(self.expected[0]).__name__} that holds {held} on calibration "
                f"{', '.join(sample.name for sample in self.samples[:3])}. Return tensors in a "
                "tuple, dict or plain object, calibrate on data that gives results, or give a "
                "metric."
            )

    def _channels(self, statistics: OutputStatistics) -> list[Channels]:
        measured = OutputStatistics()
        for result in self.expected:
            measured.add(result)
            statistics.add(result)
        return [
            Channels(axis, moments, measured.axes[axis])
            for axis, moments in statistics.axes.items()
            if axis in measured.axes and len(moments.total) > 1
        ]

    @property
    def bands(self) -> list[Band]:
        """The channels that a search must look after: the small ones, and the worst so far."""
        bands = [band for channels in self.channels for band in channels.bands]
        worst = self.last.band
        return [*bands, worst] if worst and worst not in bands else bands

    @torch.no_grad()
    def results(self, model: nn.Module) -> Iterator[Any]:
        for sample in self.samples:
            yield sample.run(model)

    def measure(self, model: nn.Module) -> float:
        actual = list(self.results(model))
        if self.metric is None:
            self.last = relative_error(self.expected, actual, self.channels)
        else:
            mean = sum(map(float, map(self.metric, self.expected, actual))) / len(self.samples)
            self.last = Measurement(math.inf if math.isnan(mean) else mean)
        return self.last.error
