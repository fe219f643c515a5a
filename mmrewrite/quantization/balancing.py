"""Even out an activation's channels, so that one scale suits them all.

    x W' = (x * s) (W / s)'

Between two convolutions this is free, as the first can produce x * s: relu(y * s) = relu(y) * s.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from mmrewrite.quantization.calibration import end_of_chain
from mmrewrite.quantization.conversion import convolution_at
from mmrewrite.quantization.dataflow import Dataflow
from mmrewrite.quantization.observers import Observer
from mmrewrite.quantization.quant_nn import QuantConv, QuantLayer, channel_axis
from mmrewrite.quantization.samples import Sample


class Rescaling(NamedTuple):
    """The convolution `writer` multiplies its channels by `factors`, and its `readers` divide."""

    writer: str
    readers: Sequence[str]
    factors: torch.Tensor


def balancing_factors(readers: Sequence[QuantLayer], observer: Observer) -> torch.Tensor:
    """Return the s that shares each channel's range between the input and its readers' weights."""
    inputs = torch.maximum(-observer.channel_low, observer.channel_high)
    columns = [by_input_channel(m, m.weight).abs().amax((1, 3)).flatten() for m in readers]
    weights = torch.stack(columns).amax(0).float()
    # A channel that was quiet in calibration may not stay so, and must not be blown up.
    inputs = inputs.clamp(min=_typical(inputs))
    factors = (weights.clamp(min=_typical(weights) / 1000) / inputs).sqrt()
    return factors / factors.median()


def _typical(magnitudes: torch.Tensor) -> float:
    return magnitudes[magnitudes > 0].median().item() if magnitudes.any() else 1.0


def by_input_channel(layer: QuantLayer, weight: torch.Tensor) -> torch.Tensor:
    """Reshape a weight of `layer` to (groups, outputs of a group, inputs of a group, taps)."""
    groups = getattr(layer, "groups", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


@torch.no_grad()
def balance_convolutions(
    model: nn.Module, flow: Dataflow, samples: Sequence[Sample]
) -> list[Rescaling]:
    """Rescale the channels between convolutions, in place. The model's results stay the same."""
    links = {conv: readers for conv in list(flow.calls) if (readers := _readers(conv, flow))}
    observers = {readers[0]: Observer(channel_axis(conv)) for conv, readers in links.items()}
    with ExitStack() as undo:
        for reader, observer in observers.items():
            hook = reader.input_quantizer.register_forward_pre_hook
            undo.enter_context(hook(lambda _, args, observer=observer: observer.add(args[0])))
        for sample in samples if links else ():
            sample.run(model)
    names = {module: name for name, module in model.named_modules()}
    steps = []
    for conv, readers in links.items():
        if observers[readers[0]].usable:
            factors = balancing_factors(readers, observers[readers[0]])
            steps.append(Rescaling(names[conv], [names[reader] for reader in readers], factors))
            rescale(model, steps[-1])
    return steps


def _readers(conv: nn.Module, flow: Dataflow) -> list[QuantConv]:
    """Return the convolutions that read this one's output, if nothing else does."""
    if not _is_plain(conv, flow):
        return []
    value, bounds = end_of_chain(flow.calls[conv][0].output)
    readers: list[Any] = [step.module for step in value.users]
    scales = bounds in ((0, math.inf), (-math.inf, math.inf))
    return readers if scales and all(_is_plain(reader, flow) for reader in readers) else []


def _is_plain(module: nn.Module | None, flow: Dataflow) -> bool:
    return (
        isinstance(module, QuantConv)
        and isinstance(module.weight, nn.Parameter)
        and len(flow.calls[module]) == 1
    )


def rescale(model: nn.Module, step: Rescaling) -> None:
    """Parameters are replaced and not written into, as they may be tied to others."""
    conv, *readers = (convolution_at(model, name) for name in (step.writer, *step.readers))
    factors = step.factors.to(conv.weight)
    _replace(conv, "weight", conv.weight * factors.view(-1, *[1] * (conv.weight.dim() - 1)))
    if conv.bias is not None:
        _replace(conv, "bias", conv.bias * factors)
    for reader in readers:
        weight = by_input_channel(reader, reader.weight) / factors.view(reader.groups, 1, -1, 1)
        _replace(reader, "weight", weight.reshape(reader.weight.shape))


def _replace(layer: nn.Module, name: str, value: torch.Tensor) -> None:
    setattr(layer, name, nn.Parameter(value, getattr(layer, name).requires_grad))
