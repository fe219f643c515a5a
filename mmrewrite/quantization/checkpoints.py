"""Rebuild a quantized model from its float model and its `state_dict`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from mmrewrite.errors import ConfigError, summarize
from mmrewrite.quantization import conversion
from mmrewrite.quantization.instances import patch_instance
from mmrewrite.quantization.patches import DEFAULT_PATCHES, QUANTIZER_NAME, Patch
from mmrewrite.quantization.preparation import copy_of
from mmrewrite.quantization.quant_nn import QuantConv
from mmrewrite.quantization.state import SETTINGS


def restore(
    model: nn.Module,
    state_dict: Mapping[str, torch.Tensor],
    patches: Sequence[Patch] = DEFAULT_PATCHES,
) -> nn.Module:
    """Return the copy of the float `model` that `state_dict` was saved from. No data is needed.

    The structure is read from the keys, so it doesn't depend on what `quantize` would now choose.
    """
    result = copy_of(model)
    load_quantized_state(result, state_dict, patches)
    return result


def load_quantized_state(
    model: nn.Module,
    state_dict: Mapping[str, torch.Tensor],
    patches: Sequence[Patch] = DEFAULT_PATCHES,
) -> None:
    """Give `model` the layers and the values of `state_dict`, in place."""
    switched = {key.rpartition(".")[0] for key in state_dict if key.split(".")[-1] == SETTINGS}
    if not switched:
        raise ConfigError("The checkpoint has no quantizer. Save the result of quantize().")
    conversion.leave_fast_paths(model)
    _rebuild(model, state_dict, switched, patches)
    hooked = {module for module in model.modules() if getattr(module, "block_depth", 0)}
    try:
        model.load_state_dict(state_dict)
    except RuntimeError as error:
        raise ConfigError(f"The checkpoint is not of this model ({summarize(error)}).") from error
    for name, module in model.named_modules():
        if isinstance(module, QuantConv) and module.block_depth and module not in hooked:
            conversion.hook_block(model, name)


def _rebuild(
    model: nn.Module,
    state: Mapping[str, torch.Tensor],
    switched: set[str],
    patches: Sequence[Patch],
) -> None:
    present = {name for name, _ in model.named_modules(remove_duplicate=False)}
    parts = (name.rpartition(".") for name in switched - present)
    patched = {owner for owner, _, child in parts if QUANTIZER_NAME.fullmatch(child)}
    for name, module in list(model.named_modules()):
        prefix = f"{name}." if name else ""
        if name in switched:
            conversion.convert_layer(module)
        if isinstance(module, QuantConv) and module.bias is None and f"{prefix}bias" in state:
            module.bias = nn.Parameter(module.weight.new_zeros(len(module.weight)))
        if conversion.is_foldable(module) and f"{prefix}running_mean" not in state:
            conversion.remove_norm(model, module)
        if name in patched:
            patch_instance(module, patches)
