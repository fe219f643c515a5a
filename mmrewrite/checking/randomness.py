"""A model that is random by design has no right answer, but it has a distribution."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from mmrewrite.checking.reference import Outcome, Reference, Tensors
from mmrewrite.checking.state.streams import agree
from mmrewrite.comparison import identical

DRAWS = 32
SIGMAS = 8  # the draws are few and their tails unknown, so only a gross difference counts


def random_outputs(reference: Reference, tensors: Tensors, first: Outcome) -> set[int]:
    """Return the outputs that change with the seed. A model that draws nothing isn't run again."""
    if not first.drew_numbers:
        return set()
    others = [reference.run(tensors, seed=seed).outputs for seed in range(1, 9)]
    return {
        index
        for index, output in enumerate(first.outputs)
        if any(index >= len(other) or not identical(output, other[index]) for other in others)
    }


def is_repeatable(reference: Reference, tensors: Tensors) -> bool:
    """Whether two calls under one seed agree, whatever new memory holds or threads do."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return agree(reference.run(tensors).outputs, reference.run(tensors).outputs)
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


def distribution_problem(
    expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor]
) -> str | None:
    """Compare draws of one output by the model and by the file."""
    if len({draw.shape for draw in (*expected, *actual)}) > 1 or not expected[0].numel():
        return None
    want, got = (torch.stack(list(draws)).double().flatten(1) for draws in (expected, actual))
    varies = float((want != want[0]).any(1).double().mean()) > 0.5
    if varies and bool((got == got[0]).all()):
        return "is the same on every call, though the model's is random"
    spreads = [float(draws.var(0).mean().sqrt()) for draws in (want, got)]
    drift = float((want.mean(0) - got.mean(0)).square().mean().sqrt())
    if drift > SIGMAS * max(spreads) * (2 / len(want)) ** 0.5 + 1e-3 * float(want.abs().max()):
        return f"is random, and its mean is off by {drift:.3g} at a spread of {spreads[0]:.3g}"
    if varies and want.numel() >= 256 and not 1 / 3 < spreads[1] / spreads[0] < 3:
        return f"is random, and has a spread of {spreads[1]:.3g}, not {spreads[0]:.3g}"
    return None
