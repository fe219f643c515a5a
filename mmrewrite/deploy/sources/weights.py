"""Load a state dict into a model, whole or not at all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from mmrewrite.deploy.sources.state_dicts import StateDict, renamed, some
from mmrewrite.errors import ConfigError, summarize


def load_weights(module: nn.Module, weights: StateDict, file: str) -> None:
    """Load every weight, or refuse and name the keys that don't fit."""
    misshapen: dict[str, str] = {}
    try:
        try:
            missing, unexpected = module.load_state_dict(weights, strict=False)
        except Exception:
            # Shapes are compared only now, as loading an older version may rebuild layers.
            misshapen = _misshapen(module, weights)
            missing, unexpected = _load_versioned(module, weights, list(misshapen))
    except Exception as error:
        raise ConfigError(f"{file} doesn't fit the model: {summarize(error)}") from error
    own = module.state_dict(keep_vars=True)
    loaded = {id(own[key]) for key in weights if key in own}  # safetensors keeps one of tied keys
    problems = {
        "Wrong shape": list(misshapen.values()),
        "Missing": [key for key in missing if id(own.get(key)) not in loaded],
        "Not in the model": unexpected,
    }
    if listed := " ".join(f"{label}: {some(keys)}." for label, keys in problems.items() if keys):
        raise ConfigError(
            f"{file} doesn't fit the model. {listed} Check the model's name, and set its sizes "
            "with --model-options, such as num_classes=10."
        )


def _misshapen(module: nn.Module, weights: StateDict) -> dict[str, str]:
    own = module.state_dict(keep_vars=True)
    return {
        key: f"{key} is {list(getattr(value, 'shape', ()))}, not {list(own[key].shape)}"
        for key, value in weights.items()
        if isinstance(own.get(key), torch.Tensor)
        and not torch.nn.parameter.is_lazy(own[key])
        and getattr(value, "shape", None) != own[key].shape
    }


def _load_versioned(module: nn.Module, weights: StateDict, without: Sequence[str]) -> Any:
    """Safetensors has no `_metadata`, and a model such as MnasNet demands its version from it."""
    rest: Any = renamed(weights, lambda key: None if key in without else key)
    if not getattr(rest, "_metadata", None):
        layers = module.named_modules(remove_duplicate=False)
        # Batch norm's version would only make it demand a counter that inference doesn't read.
        rest._metadata = {
            name: {"version": layer._version}
            for name, layer in layers
            if not hasattr(layer, "num_batches_tracked")
        }
    return module.load_state_dict(rest, strict=False)
