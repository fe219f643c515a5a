"""Layers that read one tensor, and the ways in which they can be run."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import nn

from mmrewrite.quantization.balancing import balancing_factors, by_input_channel
from mmrewrite.quantization.calibration import Observers, quantizers_in, set_weight_range, snap_bias
from mmrewrite.quantization.observers import Method, Observer
from mmrewrite.quantization.quant_nn import QuantConv, QuantLayer, QuantLinear, smoothing_of
from mmrewrite.quantization.quantizer import TensorQuantizer

STATIC, SMOOTHED, DYNAMIC, FLOAT = "static", "smoothed", "dynamic", "float"

State = dict[str, torch.Tensor]


@dataclass(eq=False)
class Group:
    """Quantized layers that share an input and so a mode, or one quantizer outside any layer.

    `errors` estimates, for each member and mode, the squared relative error that it adds to the
    model's output. `work` counts multiplications, and `size` the elements of the input.
    """

    members: dict[str, nn.Module]
    states: dict[str, dict[nn.Module, State]] = field(default_factory=dict)
    mode: str = FLOAT
    errors: dict[tuple[nn.Module, str], float] = field(default_factory=lambda: defaultdict(float))
    work: float = 0.0
    size: float = 0.0

    @property
    def modes(self) -> list[str]:
        """From the fastest to the most accurate."""
        return [mode for mode in (STATIC, SMOOTHED, DYNAMIC, FLOAT) if mode in self.states]

    def error(self, mode: str) -> float:
        return sum(self.errors[member, mode] for member in self.members.values())

    def use(self, mode: str) -> None:
        for member in self.members.values():
            self.put(member, mode)
        self.mode = mode

    def put(self, member: nn.Module, mode: str) -> None:
        member.load_state_dict(self.states[mode][member], strict=False)

    def remember(self, mode: str) -> None:
        self.states[mode] = {
            member: {
                key: value.clone() for key, value in member.state_dict().items() if key != "weight"
            }
            for member in self.members.values()
        }


def make_groups(
    model: nn.Module, observers: Observers, method: Method, kept: set[nn.Module]
) -> list[Group]:
    """Work out each group's modes, and leave it in float. Those in `kept` have no other mode."""
    members: dict[tuple[Observer, bool], dict[str, nn.Module]] = defaultdict(dict)
    inner = set()
    for name, module in model.named_modules():
        if isinstance(module, QuantLayer):
            inner.update(quantizers_in(module))
            members[observers.of[module.input_quantizer], module in kept][name] = module
        elif isinstance(module, TensorQuantizer) and module not in inner:
            members[observers.of[module], module in kept][name] = module
    groups = []
    for (observer, is_kept), found in members.items():
        group = Group(found)
        for quantizer in (q for member in found.values() for q in quantizers_in(member)):
            quantizer.disable()
        group.remember(FLOAT)
        if observer.usable and not is_kept:
            _prepare_modes(group, observer, observers, method)
        groups.append(group)
    return groups


@torch.no_grad()
def _prepare_modes(group: Group, observer: Observer, observers: Observers, method: Method) -> None:
    members = list(group.members.values())
    linear = [m for m in members if isinstance(m, QuantLinear) and m.input_quantizer.axis < 0]
    smoothing = balancing_factors(linear, observer) if linear == members else None
    for mode in (STATIC,) if smoothing is None else (STATIC, SMOOTHED, DYNAMIC):
        for member in members:
            for quantizer in quantizers_in(member):
                quantizer.enable()
                if mode == STATIC and quantizer in observers.of:
                    observers.set_range(quantizer, method)
            if mode != STATIC and smoothing is not None and isinstance(member, QuantLinear):
                _smooth(member, smoothing, observer, dynamic=mode == DYNAMIC)
            if isinstance(member, QuantConv) and member.output_quantizer.symmetric:
                member.output_quantizer.disable()  # such runtimes fuse what follows instead
            if isinstance(member, QuantLayer):
                set_weight_range(member)
                _correct_bias(member, observer)
                snap_bias(member)
        group.remember(mode)
        group.use(FLOAT)


def _smooth(layer: QuantLinear, smoothing: torch.Tensor, observer: Observer, dynamic: bool) -> None:
    layer.smoothing = smoothing.to(layer.weight.dtype)
    layer.switch(smoothed=True, dynamic=dynamic)
    factors = smoothing * observer.headroom
    low, high = (observer.channel_low * factors).min(), (observer.channel_high * factors).max()
    layer.input_quantizer.set_range(*((-float(low < 0), 1.0) if dynamic else (low, high)))


def _correct_bias(layer: QuantLayer, observer: Observer) -> None:
    """Rounding the weight shifts each output by (Q(W) - W) E[x]. Take that out of the bias."""
    if layer.bias is None or layer.input_quantizer.axis >= 0:
        return
    weight, mean = layer.weight / smoothing_of(layer), observer.channel_mean * smoothing_of(layer)
    change = by_input_channel(layer, layer.weight_quantizer(weight) - weight).float().sum(-1)
    layer.bias.sub_((change @ mean.view(len(change), -1, 1)).flatten().to(layer.bias.dtype))
