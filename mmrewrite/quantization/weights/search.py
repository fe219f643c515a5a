"""Choose the layers that get 8 bits: those that remove the most error for their bytes."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mmrewrite.core.progress import report_progress
from mmrewrite.quantization.samples import Sample
from mmrewrite.quantization.search import AIM
from mmrewrite.quantization.weights.blocks import Blocks
from mmrewrite.quantization.weights.layers import Layer, weights_in, with_weights

_NEAR = 0.6  # of the budget: an error above this is not worth another measurement


@dataclass(frozen=True)
class Step:
    """Giving `layers` 8 bits, which removes an estimated `gain` and adds `cost` bytes."""

    layers: Sequence[Layer]
    gain: float
    cost: int


def estimate_errors(
    model: nn.Module,
    rounded: Mapping[Layer, Blocks],
    samples: Sequence[Sample],
    project: Callable[[object], Tensor],
) -> dict[Layer, float]:
    """Estimate what each layer alone adds to the square of `project(result)`, a random sum.

    With its gradient G, a change D of a matrix moves that sum by sum(G * D). Rows are rounded
    independently, so their squares add. One backward pass on a sample serves all layers.
    Without a gradient, as after an argmax, a layer's own squared relative error has to do.
    """
    weights, errors = weights_in(model), dict.fromkeys(rounded, 0.0)

    def change(layer: Layer) -> Tensor:
        return rounded[layer].values().sub_(layer.matrix(weights[layer.name]))

    def add(layer: Layer, weight: Tensor) -> None:
        assert weight.grad is not None
        gradient, weight.grad = layer.matrix(weight.grad.to_dense()), None
        effects = change(layer).mul_(gradient).sum(1).nan_to_num_(0, 0, 0)
        errors[layer] += float(effects.double().square().sum()) / len(samples)

    leaves = {layer.name: nn.Parameter(weights[layer.name].detach()) for layer in rounded}
    for layer in rounded:
        leaves[layer.name].register_post_accumulate_grad_hook(functools.partial(add, layer))
    probe = with_weights(model, leaves)
    for done, sample in enumerate(samples, 1):
        with contextlib.suppress(Exception), torch.enable_grad():  # it has run without a gradient
            project(sample.run(probe)).backward(inputs=list(leaves.values()))
        report_progress("Finding sensitive layers", done, len(samples))
    if any(errors.values()):
        return errors
    norms = {layer: float(weights[layer.name].detach().norm()) or 1.0 for layer in rounded}
    return {layer: (float(change(layer).norm()) / norms[layer]) ** 2 for layer in rounded}


def by_worth(steps: Iterable[Step]) -> list[Step]:
    return sorted(steps, key=lambda step: -step.gain / step.cost)


def within_bytes(steps: Sequence[Step], room: float) -> list[Step]:
    """Return the steps, in their order, that still fit into `room` bytes."""
    taken = []
    for step in steps:
        if step.cost <= room:
            room -= step.cost
            taken.append(step)
    return taken


def fewest_steps(
    steps: Sequence[Step],
    measure: Callable[[Sequence[Step]], float],
    budget: float,
    power: int,
    trust: bool,
) -> int:
    """Return how many of `steps` meet the budget, or all. `measure` gives the error after some.

    The gains estimate the error to the `power`, in its own unit if `trust`. A measurement is a run
    of the model on all samples, so each corrects that unit, and the estimates say what to try next.
    """
    gains = (step.gain for step in reversed(steps))
    left = list(itertools.accumulate(gains, initial=0.0))  # by the number of steps not taken

    def first_below(goal: float) -> int:
        return len(left) - bisect.bisect_right(left, goal)

    failed, passed, stride = -1, len(steps), 1
    count = first_below((AIM * budget) ** power) if trust else 0
    while True:
        error = measure(steps[:count])
        if error > budget:
            failed = count
        else:
            passed = count
        if passed - failed <= 1 or _NEAR * budget <= error <= budget:
            return passed
        ratio = min(AIM * budget / error, 1e9) if error else 1e9
        guess = first_below(left[len(steps) - count] * ratio**power)
        guess = max(guess, count + stride) if error > budget else min(guess, count - stride)
        count = guess if failed < guess < passed else (failed + passed) // 2
        stride *= 2
