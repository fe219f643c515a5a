"""Tell a fault from rounding: round differently in the model, and see how far it moves."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch

from mmrewrite.checking.noise import Noise, ties_by_index
from mmrewrite.checking.reference import Reference, Tensors
from mmrewrite.comparison import column_scales, distance, scale_of

ULPS = (4,) * 3 + (16,) * 5 + (48,) * 12
MARGIN = 8  # how much further than the furthest of these runs a correct runtime may land
PATIENCE = 10  # give up after this many runs that moved nothing


class Spread:
    """How far each element of one output has moved so far, against how far the file's is off."""

    def __init__(self, expected: torch.Tensor, actual: torch.Tensor, limits: torch.Tensor):
        self.expected, self.limits = expected, limits
        self.errors = distance(expected, actual) if actual.shape == expected.shape else None
        self.moved = torch.zeros(expected.shape, dtype=torch.float64)
        self.reshaped = False
        self._jumps: list[torch.Tensor] = []  # for each run, the elements that left their limits

    def add(self, sample: torch.Tensor) -> None:
        if sample.shape != self.expected.shape:
            self.reshaped = True
            return
        moved = distance(self.expected, sample)
        self.moved = torch.maximum(self.moved, moved)
        self._jumps.append(moved > self.limits)

    def is_calm(self) -> bool:
        return not self.reshaped and not bool(self._unsteady().any())

    def explains(self) -> bool:
        """Only elements that move may differ, and by not much more than their columns move.

        Where runs jump at random, as among ties, one more may move elements that none has yet.
        """
        if self.errors is None:
            return self.reshaped
        reach = self.limits + MARGIN * column_scales(self.moved.nan_to_num(posinf=0))
        covered = (self._unsteady() & (self.errors <= reach)) | (self.moved == math.inf)
        left = (self.errors > self.limits) & ~covered
        if not bool(left.any()) or len(self._jumps) < PATIENCE:
            return not bool(left.any()) or (self.reshaped and self._is_finite(left))
        once = sum(jumps.to(torch.uint8) for jumps in self._jumps) == 1
        novel = sorted(int((jumps & once).sum()) for jumps in self._jumps)
        is_near = float(self.errors[left].max()) <= MARGIN * float(self.moved.max())
        return is_near and int(left.sum()) <= 2 * novel[-1] and novel[-2] > 0

    def is_all_noise(self) -> bool:
        swamped = (self.moved * MARGIN > scale_of(self.expected)) & (self.moved > self.limits)
        return self.reshaped or float(swamped.double().mean()) > 0.9

    def _unsteady(self) -> torch.Tensor:
        return self.moved > self.limits / MARGIN**2

    def _is_finite(self, where: torch.Tensor) -> bool:
        return self.errors is not None and bool(self.errors[where].isfinite().all())


def measure(runs: Iterable[Tensors], spreads: Mapping[int, Spread]) -> Collection[int]:
    """Add runs to the spreads of some outputs, and return those outputs that rounding explains."""
    unexplained = dict(spreads)
    for count, outputs in enumerate(runs, 1):
        for index, spread in list(unexplained.items()):
            if index < len(outputs):
                spread.add(outputs[index])
            if spread.explains():
                del unexplained[index]
        is_hopeless = count >= PATIENCE and any(map(Spread.is_calm, unexplained.values()))
        if not unexplained or is_hopeless:
            break
    return spreads.keys() - unexplained.keys()


def noisy_runs(reference: Reference, tensors: Tensors, coarseness: float) -> Iterator[Tensors]:
    """Yield the outputs of one run after another, with ever more noise."""
    for seed, ulps in enumerate(ULPS):
        noise = Noise(ulps * coarseness, seed)
        if reference.takes_modes:
            sample = reference.attempt(tensors, through=noise)
        else:  # all that can be disturbed is the input
            sample = reference.attempt([noise.disturbed(tensor) for tensor in tensors])
        if not isinstance(sample, str):  # or else the noise left the model's domain
            yield sample.outputs
        if seed == 0 and noise.has_sorted:  # among many ties, chance may never find that order
            sample = reference.attempt(tensors, through=ties_by_index)
            yield from () if isinstance(sample, str) else [sample.outputs]
