"""Make the copy of a model that has quantizers in place and still gives the float results."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from mmrewrite.errors import ConfigError, summarize
from mmrewrite.quantization import conversion
from mmrewrite.quantization.accuracy import Evaluator
from mmrewrite.quantization.balancing import Rescaling, balance_convolutions
from mmrewrite.quantization.calibration import quantizers_in, watch_layers
from mmrewrite.quantization.dataflow import Dataflow
from mmrewrite.quantization.errors import CalibrationError
from mmrewrite.quantization.instances import patch_instance
from mmrewrite.quantization.patches import DEFAULT_PATCHES, Patch
from mmrewrite.quantization.quantizer import QuantDescriptor
from mmrewrite.quantization.samples import Sample

_SAME = 1e-3  # the relative error of rearranged float arithmetic stays far below this


@dataclass
class Prepared:
    model: nn.Module
    flow: Dataflow
    notes: list[str]
    folds: list[tuple[str, str]]
    rescalings: list[Rescaling]


def copy_of(
    model: nn.Module, share_weights: bool = False, others: Mapping[int, torch.Tensor] | None = None
) -> nn.Module:
    """Return a copy in eval mode. `others` take the places of the tensors with these ids."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ConfigError(f"Quantization takes an eager nn.Module, not a {type(model).__name__}.")
    memo: dict[int, torch.Tensor] = (
        {id(weight): weight for weight in model.parameters()} if share_weights else {}
    )
    for module in model.modules():  # deepcopy refuses computed tensors, such as weight_norm's
        kept = (item for item in vars(module).values() if isinstance(item, torch.Tensor))
        memo |= {id(tensor): tensor.detach().clone() for tensor in kept if not tensor.is_leaf}
    try:
        return copy.deepcopy(model, {**memo, **(others or {})}).eval()
    except Exception as error:
        raise ConfigError(
            f"Quantization works on a copy, and the model can't be copied ({summarize(error)}). "
            "Take what can't be copied off the model."
        ) from error


def prepare(
    reference: nn.Module,
    samples: Sequence[Sample],
    patches: Sequence[Patch] | None,
    inputs: QuantDescriptor,
    weights: QuantDescriptor,
    layer_inputs_only: bool = False,
) -> Prepared:
    """Convert the layers, fold BatchNorm, balance channels and cover residual additions."""
    evaluator = Evaluator(reference, samples[:1], None)
    patches = patches or () if layer_inputs_only else patches
    model, notes = _converted(reference, patches, inputs, weights)
    folds = conversion.fold_norms(model, watch_layers(model, samples[0]))
    rescalings = _exact_balancing(model, samples, evaluator)
    if rescalings is None:
        folds, rescalings = [], []
        model, notes = _converted(reference, patches, inputs, weights)
        notes.append("BatchNorm was not folded and channels not balanced: it changed the results.")
    elif folds:
        notes.append(f"{len(folds)} BatchNorm layers were folded into convolutions.")
    flow = watch_layers(model, samples[0])
    if not layer_inputs_only:
        conversion.cover_shortcuts(model, flow)
    return Prepared(model, flow, notes, folds, rescalings)


def rounding_limit(model: nn.Module) -> float:
    """The relative error up to which a rearranged model still counts as the same."""
    kinds = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    return max([_SAME, *(8 * torch.finfo(kind).eps for kind in kinds)])


def _exact_balancing(
    model: nn.Module, samples: Sequence[Sample], evaluator: Evaluator
) -> list[Rescaling] | None:
    """Return None if the results change, as when a layer's weights are read from outside it."""
    try:
        rescalings = balance_convolutions(model, watch_layers(model, samples[0]), samples)
        return rescalings if evaluator.measure(model) <= rounding_limit(model) else None
    except CalibrationError:  # if a sample is at fault, it fails again when it is observed
        return None


def _converted(
    reference: nn.Module,
    patches: Sequence[Patch] | None,
    inputs: QuantDescriptor,
    weights: QuantDescriptor,
) -> tuple[nn.Module, list[str]]:
    model = copy_of(reference)
    modules = list(model.modules())
    built_with_quantizers = bool(quantizers_in(model))
    conversion.leave_fast_paths(model)
    for module in modules:
        conversion.convert_layer(module, inputs, weights)
    if built_with_quantizers:
        patches = ()
    elif patches is None:
        patches = DEFAULT_PATCHES if inputs.symmetric or not quantizers_in(model) else ()
    notes = [
        f"{type(module).__name__}, {site}"
        for module in (modules if patches else ())
        for site in patch_instance(module, patches, inputs)
    ]
    if not quantizers_in(model):
        raise ConfigError(
            "The model has nothing to quantize: no Linear or convolution layer, and no matrix "
            "product in its own methods. Export it in float."
        )
    return model, list(dict.fromkeys(notes))
