"""Look for inputs of the model that bring a piece the operands on which it is wrong."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import torch

from mmrewrite.checking.hazards import Runaway, time_limit
from mmrewrite.checking.isolation import Reached, Suspect
from mmrewrite.checking.probing import Prober
from mmrewrite.checking.reference import Tensors
from mmrewrite.checking.value_probes import styled

FACTORS = (1e-6, 1e-2, 1e2, -1e2, 1e4, -1e4)
STEPS = 40  # of L-BFGS
SECONDS = 20.0  # after which the descent ends with what it has


def steer(prober: Prober, suspect: Suspect) -> None:
    """Probe the whole model with each candidate, until one shows the fault."""
    name = f"values that give {suspect.piece.name} {suspect.style.name}"
    for tensors in _candidates(prober, suspect):
        prober.at_edge(name, tensors)
        if prober.halted:
            return


def _candidates(prober: Prober, suspect: Suspect) -> Iterator[Tensors]:
    """The operands themselves, the same style, other scales, and then gradient descent."""
    example = prober.example
    passed = {
        number: suspect.operands[place]
        for number, tensor in enumerate(example)
        for place in suspect.changed
        if _holds_the_same(tensor, suspect.piece.operands[place])
    }
    if passed:
        yield [passed[n].reshape(t.shape) if n in passed else t for n, t in enumerate(example)]
    for _, tensors in styled(
        suspect.style, example, example, range(len(example)), prober.generator
    ):
        yield tensors
    for factor in FACTORS:
        scaled = [tensor * factor if tensor.is_floating_point() else tensor for tensor in example]
        if all(bool(tensor.isfinite().all()) for tensor in scaled):
            yield scaled
    if not prober.judge.first.changed_state:  # or autograd would attach itself to the buffers
        yield from _descend(prober, suspect)


def _holds_the_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    is_alike = a.dtype is b.dtype and a.numel() == b.numel() and a.layout is torch.strided
    return is_alike and torch.equal(a.flatten(), b.flatten())


def _descend(prober: Prober, suspect: Suspect) -> list[Tensors]:
    """Move the float inputs until the piece's operands are as near the suspect's as they get."""
    best: list[tuple[float, Tensors]] = []
    first: list[float] = []
    deadline = time.monotonic() + SECONDS

    def loss() -> torch.Tensor:
        if time.monotonic() > deadline:
            raise Runaway
        bounded = prober.bounded(inputs)
        gap = _gap(suspect, bounded, prober.judge.reference.patience(inputs))
        if not best or float(gap.detach()) < best[0][0]:
            best[:] = [(float(gap.detach()), [tensor.detach().clone() for tensor in bounded])]
        first[:] = first or [float(gap.detach())]
        gap = gap * (1e6 / first[0])  # L-BFGS stops learning from gaps that are small in themselves
        for tensor, slope in zip(
            free, torch.autograd.grad(gap, free, allow_unused=True), strict=True
        ):
            tensor.grad = None if slope is None else slope.contiguous()
        return gap.detach()

    # It fails where there is no gradient, or once the inputs leave the model's domain.
    with contextlib.suppress(Exception, Runaway), torch.inference_mode(False), torch.enable_grad():
        inputs = [t.clone(memory_format=torch.contiguous_format) for t in prober.example]
        free = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
        torch.optim.LBFGS(free, max_iter=STEPS, line_search_fn="strong_wolfe").step(loss)
    return [tensors for _, tensors in best if all(bool(t.isfinite().all()) for t in tensors)]


def _gap(suspect: Suspect, inputs: Tensors, seconds: float) -> torch.Tensor:
    try:
        with time_limit(seconds):
            suspect.piece.reach(inputs)
    except Reached as reached:
        pairs = ((reached.args[0][place], suspect.operands[place]) for place in suspect.changed)
        return torch.stack([(a.double() - b.double()).square().mean() for a, b in pairs]).sum()
    raise Runaway("the piece was not reached")
