"""Estimate what each layer, in each mode, adds to the error of the model's output.

A small change d in a layer's output moves the model's by J d. With random signs v, one backward
pass gives g = J' v at every layer at once, and sum((g * d) ** 2) estimates |J d| ** 2. Trying the
layers one at a time would take a run of the model for each.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from mmrewrite.core.progress import report_progress
from mmrewrite.quantization.accuracy import spread
from mmrewrite.quantization.channels import Band, as_real, by_channel
from mmrewrite.quantization.groups import FLOAT, Group
from mmrewrite.quantization.quant_nn import QuantConv, channel_axis
from mmrewrite.quantization.quantizer import is_float_tensor
from mmrewrite.quantization.samples import Sample, outputs_in


def estimate_errors(
    model: nn.Module, groups: Sequence[Group], samples: Sequence[Sample], bands: Sequence[Band]
) -> None:
    """Fill in the `errors`, `work` and `size` of `groups`, and leave them in float.

    The squared errors of the outputs and of `bands` are added up.
    """
    for group in groups:
        group.use(FLOAT)
        group.errors.clear()
        group.work = group.size = 0
    generator = torch.Generator().manual_seed(0)
    for done, sample in enumerate(samples, 1):
        probe = _Probe(1 / len(samples), bands)
        with ExitStack() as undo, torch.inference_mode(False), torch.enable_grad():
            for group in groups:
                for member in group.members.values():
                    hook = functools.partial(probe.compare, group)
                    options = {"prepend": True, "with_kwargs": True}
                    undo.enter_context(member.register_forward_hook(hook, **options))
            probe.weigh(model, sample, generator)
        report_progress("Finding sensitive layers", done, len(samples))


class _Probe:
    def __init__(self, share: float, bands: Sequence[Band]):
        self.share, self.bands = share, bands
        self.anchor = torch.zeros((), requires_grad=True)
        self.local: list[tuple[Group, nn.Module, str, float]] = []

    def weigh(self, model: nn.Module, sample: Sample, generator: torch.Generator) -> None:
        """Without a gradient, as after an argmax, a layer's own relative error has to do."""
        if not self._backward(model, sample, generator):
            self.local.clear()
            with torch.no_grad():
                sample.run(model)
            for group, member, mode, error in self.local:
                group.errors[member, mode] += error * self.share

    def _backward(self, model: nn.Module, sample: Sample, generator: torch.Generator) -> bool:
        try:
            torch.autograd.grad(projection(sample.run(model), self.bands, generator), self.anchor)
        except Exception:  # the sample has run before, so it is the gradient that fails
            return False
        return True

    def compare(self, group: Group, member: nn.Module, args: Any, kwargs: Any, y: Any) -> Any:
        if not is_float_tensor(y) or not y.numel():
            return None
        weight, x = getattr(member, "weight", None), next(iter((*args, *kwargs.values())))
        group.work += y.numel() * (1 if weight is None else weight[0].numel()) * self.share
        group.size += x.numel() * self.share / len(group.members)
        changes, backward = {}, torch.is_grad_enabled()
        with torch.no_grad():
            for mode in group.modes[:-1]:
                group.put(member, mode)
                changes[mode] = (member.forward(*args, **kwargs) - y).float()
            group.put(member, FLOAT)
            if not backward:
                self.local += [
                    (group, member, mode, self._own_error(member, y, change))
                    for mode, change in changes.items()
                ]
        if not changes or not backward:
            return None
        y = y + self.anchor
        y.register_hook(functools.partial(self._add, group, member, changes))
        return y

    def _own_error(self, member: nn.Module, y: torch.Tensor, change: torch.Tensor) -> float:
        """The squared relative error of a layer's output: by channel, if any channel is small."""
        if isinstance(member, QuantConv) and _rectifies(member):
            y, change = y.relu(), change.where(y > 0, 0)
        dim = channel_axis(member)
        error, energy = (
            (by_channel(t, dim) if self.bands and t.dim() else t.reshape(1, -1)).square().sum(1)
            for t in (change, y.float())
        )
        return (error / energy.where(energy > 0, 1.0)).mean().item()

    def _add(
        self, group: Group, member: nn.Module, changes: dict[str, torch.Tensor], g: torch.Tensor
    ) -> None:
        for mode, change in changes.items():
            effect = (g * change).nan_to_num_(0.0, 0.0, 0.0)
            if isinstance(member, QuantConv):  # clipping errs one way over a whole feature map
                effect = effect.flatten(-len(member.stride)).sum(-1)
            group.errors[member, mode] += effect.square().sum().item() * self.share


def _rectifies(conv: QuantConv) -> bool:
    """Ahead of a ReLU, the output's grid starts at zero. What it cuts off there is no error."""
    quantizer = conv.output_quantizer
    return not quantizer.symmetric and not quantizer.zero_point.any()


def projection(result: Any, bands: Sequence[Band], generator: torch.Generator) -> torch.Tensor:
    """Return a random sum of the outputs, whose squared change estimates their squared error."""
    terms = [
        _projection(y, [band for band in bands if band.axis.path == path], generator)
        for path, y in outputs_in(result).items()
        if y.requires_grad and y.numel()
    ]
    return sum(terms[1:], terms[0])


def _projection(y: torch.Tensor, bands: Sequence[Band], generator: torch.Generator) -> torch.Tensor:
    """Sum `y` with random signs, each value weighted as the measured error weights it."""
    y = as_real(y).float().nan_to_num(0.0, 0.0, 0.0)
    signs = torch.randint(2, y.shape, generator=generator).to(y) * 2 - 1
    weights = torch.tensor(1 / (spread(y.detach()) or 1.0), dtype=torch.float64, device="cpu")
    for band in bands:
        dim = band.axis.dim
        if y.dim() == band.axis.rank and band.indices.max() < y.shape[dim]:
            along = weights.new_zeros(y.shape[dim])
            along[band.indices] = len(along) / y.numel() / band.energy
            weights = weights + along.view(-1, *[1] * (y.dim() - dim - 1))
    return (y * signs * weights.sqrt().clamp(max=1e30).to(y)).sum()
