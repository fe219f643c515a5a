"""Find the weights that a model multiplies by or looks up, and make a copy with rounded ones.

Layers are found by what the model computes, so `nn.Linear`, `F.linear`, `x @ W` and GPT-2's
`Conv1D` are all alike. The copy is the same model with other values in its weights, each of which
carries its `Blocks`. It is captured as any float model is, and a graph rule packs the weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmrewrite.quantization.preparation import copy_of
from mmrewrite.quantization.samples import Sample
from mmrewrite.quantization.weights.blocks import Blocks, round_activations
from mmrewrite.torch_compat.tracing import storage_of
from mmrewrite.torch_compat.watching import Call, Intercept, is_operator

_ROUNDED = "mmrewrite_rounded"  # the attribute of a rounded weight
# The place of x in x @ W. In inference mode, linear and matmul are seen whole.
_PRODUCTS = dict.fromkeys(("mm", "bmm", "matmul", "linear"), 0) | {"addmm": 1, "baddbmm": 1}
_PRODUCTS |= dict.fromkeys(("_grouped_mm", "grouped_mm_fallback"), 0)


@dataclass(frozen=True)
class Layer:
    """A matrix, or a stack of them such as experts, whose products sum over `axis`: -1 or -2."""

    name: str
    axis: int

    def matrix(self, weight: Tensor) -> Tensor:
        """Return `weight` with a row for each output, on the CPU."""
        return weight.detach().movedim(self.axis, -1).flatten(0, -2).cpu()

    def shaped(self, matrix: Tensor, like: Tensor) -> Tensor:
        """Undo `matrix`."""
        shape = like.movedim(self.axis, -1).shape
        return matrix.view(shape).movedim(-1, self.axis).contiguous().to(like.device)


class Rounded(NamedTuple):
    layer: Layer
    blocks: Blocks


class Use(NamedTuple):
    """A product of the argument at `place` with a layer, or a lookup of it in the layer."""

    layer: Layer
    place: int
    is_lookup: bool


def weights_in(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers. One that is tied is listed once."""
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def rounded_in(model: nn.Module) -> list[tuple[Tensor, Rounded]]:
    """Return the rounded weights of a copy that `with_weights` made, or of a part of one."""
    weights = weights_in(model).values()
    return [(x, vars(x)[_ROUNDED]) for x in weights if _ROUNDED in vars(x)]


def rounded_weight(like: Tensor, layer: Layer, blocks: Blocks) -> Tensor:
    """Return what takes the place of the weight `like`."""
    weight = layer.shaped(blocks.values(), like)
    weight = nn.Parameter(weight, like.requires_grad) if isinstance(like, nn.Parameter) else weight
    setattr(weight, _ROUNDED, Rounded(layer, blocks))
    return weight


def with_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """Return a copy that has these weights by name, and shares the model's other parameters."""
    own = weights_in(model)
    return copy_of(model, True, {id(own[name]): new for name, new in weights.items()})


def rounding_activations(model: nn.Module) -> Intercept:
    """Return a mode in which products with rounded weights round their input, as kernels do."""
    found = rounded_in(model)
    uses = _Uses({layer.name: weight for weight, (layer, _) in found})
    sizes = {layer.name: blocks.format.size for _, (layer, blocks) in found}

    def handle(call: Call) -> Any:
        if (use := uses.of(call)) and not use.is_lookup:
            given = list(call.args)
            given[use.place] = round_activations(given[use.place], sizes[use.layer.name])
            call = call._replace(args=tuple(given))
        return call.run()

    return _Watch(handle)


class _Watch(Intercept):
    """Lets `torch.cond` and its like run, though unobserved."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, tuple(args), kwargs or {})
        return self.handle(call) if is_operator(func) else call.run()


class _Uses:
    """Recognizes the calls that use one of `weights`, or a view of its rows, as a layer."""

    def __init__(self, weights: Mapping[str, Tensor]):
        self.weights: dict[int | None, list[tuple[str, Tensor]]] = {}
        for name, weight in weights.items():
            if _fits(weight):
                self.weights.setdefault(storage_of(weight), []).append((name, weight))

    def of(self, call: Call) -> Use | None:
        if is_lookup := call.name == "embedding":
            place, view, axis = 1, call.args[0], -1
        elif call.name in _PRODUCTS:
            place = _PRODUCTS[call.name]
            view, axis = call.args[place + 1], -1 if call.name == "linear" else -2
        else:
            return None
        for name, weight in self.weights.get(storage_of(view), ()) if view.dim() > 1 else ():
            if 0 <= view.storage_offset() - weight.storage_offset() < weight.numel():
                for own in (-1, -2):
                    if (weight.size(own), weight.stride(own)) == (
                        view.size(axis),
                        view.stride(axis),
                    ):
                        return Use(Layer(name, own), place, is_lookup)
        return None


@dataclass
class Survey:
    """What some runs showed. `inputs` holds the layers, each with the first that read its input.

    `hessians` has x'x by that first reader.
    """

    inputs: dict[Layer, Layer] = field(default_factory=dict)
    hessians: dict[Layer, Tensor] = field(default_factory=dict)

    def run(self, model: nn.Module, sample: Sample, with_hessians: bool = False) -> Any:
        """Add what one call shows, and return its result."""
        recent: list[tuple[Tensor, Layer]] = []  # holding an input keeps its memory from reuse

        def see(use: Use, x: Tensor) -> None:
            layer = use.layer
            if Layer(layer.name, -3 - layer.axis) in self.inputs:
                return  # blocks can run along one axis only
            if use.is_lookup:
                self.inputs.setdefault(layer, layer)
                return
            first = next((each for other, each in recent if _is_same(x, other)), layer)
            recent[:] = [*recent[-3:], (x, self.inputs.setdefault(layer, first))]
            if with_hessians and self.inputs[layer] == layer:
                rows = torch.atleast_2d(x).flatten(0, -2)
                if layer not in self.hessians:
                    self.hessians[layer] = rows.new_zeros(rows.shape[1], rows.shape[1])
                _add_upper_triangle(self.hessians[layer], _without_giants(rows))

        return watch_uses(model, sample, see)

    def add_idle_layers(self, model: nn.Module) -> None:
        """Add the `nn.Linear` layers that no run has reached, such as a rare expert's."""
        linear = {id(each.weight) for each in model.modules() if type(each) is nn.Linear}
        seen = {layer.name for layer in self.inputs}
        for name, weight in weights_in(model).items():
            if id(weight) in linear and name not in seen and _fits(weight):
                self.inputs[Layer(name, -1)] = Layer(name, -1)

    def siblings(self) -> Iterable[list[Layer]]:
        """Return the layers, in groups that read one input. The first of each has the Hessian."""
        groups: dict[Layer, list[Layer]] = {}
        for layer, first in self.inputs.items():
            groups.setdefault(first, []).append(layer)
        return groups.values()

    def take_hessian(self, layer: Layer) -> Tensor | None:
        """Return a Hessian, if data has reached the layer, and forget it."""
        upper = self.hessians.pop(layer, None)
        return None if upper is None else (upper.triu() + upper.triu(1).T).cpu()


@torch.no_grad()
def watch_uses(model: nn.Module, sample: Sample, see: Callable[[Use, Tensor], None]) -> Any:
    """Run `model`, and call `see` with each use of a layer and its other operand."""
    uses = _Uses(weights_in(model))

    def handle(call: Call) -> Any:
        if use := uses.of(call):
            see(use, call.args[use.place])
        return call.run()

    with _Watch(handle):
        return sample.run(model)


def _fits(weight: Tensor) -> bool:
    is_plain = weight.dtype is torch.float32 and weight.layout is torch.strided
    return is_plain and weight.dim() > 1 and weight.numel() > 0


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and a.shape == b.shape and a.stride() == b.stride()


def _without_giants(rows: Tensor) -> Tensor:
    """Shorten rows to twice the median. A first token can outweigh all the others together."""
    lengths = rows.norm(dim=1, keepdim=True)
    return rows * (2 * lengths[lengths > 0].median() / lengths).nan_to_num_(1.0).clamp_(max=1)


def _add_upper_triangle(total: Tensor, x: Tensor, band: int = 192) -> None:
    """Add x'x on and above the diagonal, which is little more than half the work."""
    for start in range(0, len(total), band):
        total[start : start + band, start:].addmm_(x[:, start : start + band].T, x[:, start:])
