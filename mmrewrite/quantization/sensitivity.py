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
from mmrewrite.quantization.groups import FLOAT, Group
from mmrewrite.quantization.quant_nn import QuantConv
from mmrewrite.quantization.quantizer import is_float_tensor
from mmrewrite.quantization.samples import Sample, tensors_in


def estimate_errors(model: nn.Module, groups: Sequence[Group], samples: Sequence[Sample]) -> None:
    """Fill in the `errors`, `work` and `size` of `groups`, and leave them in float."""
    for group in groups:
        group.use(FLOAT)
        group.errors.clear()
        group.work = group.size = 0
    generator = torch.Generator().manual_seed(0)
    for done, sample in enumerate(samples, 1):
        probe = _Probe(1 / len(samples))
        with ExitStack() as undo, torch.inference_mode(False), torch.enable_grad():
            for group in groups:
                for member in group.members.values():
                    hook = functools.partial(probe.compare, group)
                    options = {"prepend": True, "with_kwargs": True}
                    undo.enter_context(member.register_forward_hook(hook, **options))
            probe.weigh(model, sample, generator)
        report_progress("Finding sensitive layers", done, len(samples))


class _Probe:
    def __init__(self, share: float):
        self.share = share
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
            outputs = [tensor for _, tensor in tensors_in(sample.run(model))]
            loss = sum(_projection(y, generator) for y in outputs if y.requires_grad and y.numel())
            torch.autograd.grad(loss, self.anchor)
        except Exception:  # the sample has run before, so it is the gradient that fails
            return False
        return True

    def compare(self, group: Group, member: nn.Module, args: Any, kwargs: Any, y: Any) -> Any:
        if not is_float_tensor(y) or not y.numel():
            return None
        weight, x = getattr(member, "weight", None), next(iter((*args, *kwargs.values())))
        group.work += y.numel() * (1 if weight is None else weight[0].numel()) * self.share
        group.size += x.numel() * self.share / len(group.members)
        changes = {}
        with torch.no_grad():
            for mode in group.modes[:-1]:
                group.put(member, mode)
                changes[mode] = (member.forward(*args, **kwargs) - y).float()
            group.put(member, FLOAT)
            size = y.float().square().sum().item() or 1.0
            self.local += [
                (group, member, m, d.square().sum().item() / size) for m, d in changes.items()
            ]
        if not changes or not torch.is_grad_enabled():
            return None
        y = y + self.anchor
        y.register_hook(functools.partial(self._add, group, member, changes))
        return y

    def _add(
        self, group: Group, member: nn.Module, changes: dict[str, torch.Tensor], g: torch.Tensor
    ) -> None:
        for mode, change in changes.items():
            effect = (g * change).nan_to_num_(0.0, 0.0, 0.0)
            if isinstance(member, QuantConv):  # clipping errs one way over a whole feature map
                effect = effect.flatten(-len(member.stride)).sum(-1)
            group.errors[member, mode] += effect.square().sum().item() * self.share


def _projection(y: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    y = y.float().nan_to_num(0.0, 0.0, 0.0)
    signs = torch.randint(2, y.shape, generator=generator).to(y) * 2 - 1
    return (y * signs).sum() / (spread(y.detach()) ** 0.5 or 1.0)
