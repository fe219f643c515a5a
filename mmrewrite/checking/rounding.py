"""Tell a fault from rounding: round differently in the model, and see how far it moves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch

from mmrewrite.checking.compare import distance, limit_for, scale_of
from mmrewrite.checking.reference import Outcome, Reference, Tensors
from mmrewrite.internals.watching import RoundDifferently

ULPS = (4,) * 6 + (16,) * 6 + (48,) * 8
MARGIN = 8  # how much further than the furthest of these runs a correct runtime may land
PATIENCE = 8  # give up after this many runs that moved nothing


class _Spread:
    """How far each element of one output has moved so far."""

    def __init__(self, expected: torch.Tensor, actual: torch.Tensor, tolerance: float):
        self.expected, self.actual = expected, actual
        self.limit = limit_for(expected, tolerance)
        self.moved = torch.zeros(expected.shape, dtype=torch.float64)
        self.reshaped = False

    def add(self, sample: torch.Tensor) -> None:
        if sample.shape == self.expected.shape:
            self.moved = torch.maximum(self.moved, distance(self.expected, sample))
        else:
            self.reshaped = True

    def is_calm(self) -> bool:
        return not self.reshaped and not bool((self.moved > self.limit / 100).any())

    def explains(self) -> bool:
        """Only elements that move may differ, and by not much more than any of them moves."""
        if self.actual.shape != self.expected.shape:
            return self.reshaped
        errors = distance(self.expected, self.actual)
        wrong = errors > self.limit
        unsteady = self.moved > self.limit / MARGIN**2
        reach = self.limit + MARGIN * float(self.moved.max())
        return bool(unsteady[wrong].all()) and float(errors.max()) <= reach

    def is_all_noise(self) -> bool:
        swamped = self.moved * MARGIN > max(scale_of(self.expected), self.limit)
        return self.reshaped or float(swamped.double().mean()) > 0.9


def within_rounding(
    reference: Reference,
    tensors: Tensors,
    expected: Outcome,
    differing: Mapping[int, tuple[torch.Tensor, float]],
    precision: float | None = None,
) -> dict[int, bool]:
    """Given each differing output's value and tolerance, return those that rounding explains.

    Each maps to whether rounding swamps it, so that the comparison showed nothing. A reduced
    `precision` is already in the tolerance of floats; for integers, such as an argmax, it is noise.
    """
    spreads = {i: _Spread(expected.outputs[i], *given) for i, given in differing.items()}
    discrete = any(not tolerance for _, tolerance in differing.values())
    coarseness = max((precision or 0) / (max(ULPS) * 2**-23), 1) if discrete else 1
    for count, sample in enumerate(_samples(reference, tensors, expected, coarseness), 1):
        for index, spread in spreads.items():
            spread.add(sample.outputs[index])
        if all(spread.explains() for spread in spreads.values()):
            break
        if count >= PATIENCE and any(spread.is_calm() for spread in spreads.values()):
            break
    return {i: spread.is_all_noise() for i, spread in spreads.items() if spread.explains()}


def _samples(
    reference: Reference, tensors: Tensors, expected: Outcome, coarseness: float
) -> Iterator[Outcome]:
    for seed, ulps in enumerate(ULPS):
        mode = RoundDifferently(ulps * coarseness, seed)
        inputs = [tensor.clone() for tensor in tensors]
        for tensor in inputs if seed % 2 else ():  # stands for rounding inside an operator
            mode.disturb(tensor)
        for under in (mode, None):
            try:
                sample = reference.run(inputs, under=under)
            except Exception:  # the noise left its domain, or it can't run under a dispatch mode
                continue
            if len(sample.outputs) == len(expected.outputs):
                yield sample
            break
