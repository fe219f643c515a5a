"""How far the quantized model is from the float one, on samples that calibration didn't see."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from mmrewrite.quantization.errors import CalibrationError
from mmrewrite.quantization.samples import Sample, tensors_in

Metric = Callable[[Any, Any], float]

_MASKED = 1e30
_OFFSET_LIMIT = 3  # in standard deviations
_FEWEST_FOR_SPREAD = 8


def spread(y: torch.Tensor) -> float:
    """The sum of squares that an error is relative to.

    Logits often share a large offset, which would hide an error that reorders them. So the values'
    root mean square counts for at most three of their standard deviations.
    """
    y = y.double()
    whole = y.square().sum().item()
    varying = (y - y.mean()).square().sum().item() if y.numel() >= _FEWEST_FOR_SPREAD else 0
    return min(whole, _OFFSET_LIMIT**2 * varying) or whole


def relative_error(expected: Sequence[Any], actual: Sequence[Any]) -> float:
    """Return |actual - expected| / |expected| over all samples, for the output where it is worst.

    For integers it is the share that differs. A result of another shape counts as all zeros.
    """
    pairs: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
    for ours, theirs in zip(expected, actual, strict=True):
        others = dict(tensors_in(theirs))
        for path, tensor in tensors_in(ours):
            other = others.get(path)
            if other is None or other.shape != tensor.shape:
                other = torch.zeros_like(tensor)
            pairs[path].append((tensor.flatten(), other.flatten()))
    errors = [_error(*map(torch.cat, zip(*found, strict=True))) for found in pairs.values()]
    return max((math.inf if math.isnan(error) else error for error in errors), default=0.0)


def _error(expected: torch.Tensor, actual: torch.Tensor) -> float:
    if expected.is_complex():
        expected, actual = torch.view_as_real(expected), torch.view_as_real(actual)
    if not expected.is_floating_point():
        return float((expected != actual).sum()) / max(expected.numel(), 1)
    real = expected.abs() < _MASKED
    expected, actual = expected[real].double(), actual[real].double()
    return math.sqrt((actual - expected).square().sum().item() / (spread(expected) or 1e-30))


def same_top_class(expected: Sequence[Any], actual: Iterable[Any]) -> tuple[int, int] | None:
    """If the first output is a table of scores, count the rows that keep their best, and all."""
    same = rows = 0
    for results in zip(expected, actual, strict=True):
        ours, theirs = (next(tensors_in(result), ("", torch.zeros(0)))[1] for result in results)
        is_table = ours.dim() == 2 and ours.shape[1] > 1 and ours.is_floating_point()
        if not is_table or ours.shape != theirs.shape:
            return None
        same, rows = same + int((ours.argmax(1) == theirs.argmax(1)).sum()), rows + len(ours)
    return same, rows


class Judge:
    """Holds the float model's results, and measures another model against them."""

    def __init__(self, reference: nn.Module, samples: Sequence[Sample], metric: Metric | None):
        self.samples, self.metric = samples, metric
        self.expected = list(self.results(reference))
        for sample, result in zip(samples, self.expected, strict=True):
            if any(tensor.isnan().any() for _, tensor in tensors_in(result)):
                raise CalibrationError(
                    f"Calibration {sample.name} leads to NaN or infinity in the float model. "
                    "Check its preprocessing, or leave it out."
                )

    @torch.no_grad()
    def results(self, model: nn.Module) -> Iterator[Any]:
        for sample in self.samples:
            yield sample.run(model)

    def measure(self, model: nn.Module) -> float:
        actual = list(self.results(model))
        if self.metric is None:
            return relative_error(self.expected, actual)
        mean = sum(map(float, map(self.metric, self.expected, actual))) / len(self.samples)
        return math.inf if math.isnan(mean) else mean
