"""What `quantize` did to a model, in a form that repeats it without calibration data.

A recipe holds no weights. Replayed on a float model, it gives the quantized copy of *that* model,
so a check against the result still depends on the user's weights.
"""

from __future__ import annotations

import contextlib
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from mmrewrite.errors import ConfigError, ExportError, RewriteError, summarize
from mmrewrite.quantization import conversion
from mmrewrite.quantization.accuracy import relative_error
from mmrewrite.quantization.balancing import Rescaling, rescale
from mmrewrite.quantization.calibration import set_weight_range, snap_bias
from mmrewrite.quantization.checkpoints import load_quantized_state
from mmrewrite.quantization.errors import CalibrationError
from mmrewrite.quantization.preparation import copy_of, rounding_limit
from mmrewrite.quantization.quant_nn import QuantLayer
from mmrewrite.quantization.samples import Sample
from mmrewrite.quantization.state import SETTINGS, Switched

FORMAT_VERSION = 1
_MALFORMED = (ValueError, LookupError, TypeError, zipfile.BadZipFile, zlib.error)

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Recipe:
    """The changes to a model's parameters, in order. Layers and parameters go by name."""

    folds: Sequence[tuple[str, str]]  # a convolution, and the BatchNorm that went into it
    rescalings: Sequence[Rescaling]
    bias_corrections: Tensors


def biases_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return a copy of each quantized layer's bias. A shared one is listed once."""
    biases = {id(module.bias) for module in model.modules() if isinstance(module, QuantLayer)}
    return {name: p.detach().clone() for name, p in model.named_parameters() if id(p) in biases}


def save_recipe(model: nn.Module, path: Path) -> None:
    """Write the recipe and the scales of a result of `quantize`. Other models have no recipe."""
    recipe: Recipe | None = vars(model).get("quantization_recipe")
    if recipe is None:
        return
    steps = {
        "format_version": FORMAT_VERSION,
        "folds": recipe.folds,
        "rescalings": [(step.writer, step.readers) for step in recipe.rescalings],
    }
    tensors = {f"factors:{step.writer}": step.factors for step in recipe.rescalings}
    tensors |= {f"correction:{name}": shift for name, shift in recipe.bias_corrections.items()}
    tensors |= {
        f"state:{name}.{buffer}" if name else f"state:{buffer}": getattr(module, buffer)
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Switched)
        for buffer in (SETTINGS, *module.calibrated_buffers)
    }
    arrays: dict[str, Any] = {
        key: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
        for key, tensor in tensors.items()
    }
    np.savez(path, steps=json.dumps(steps), **arrays)


@torch.inference_mode(False)
def replay_recipe(model: nn.Module, path: Path, example: Sample) -> nn.Module:
    """Return a copy of the float `model`, quantized as the file at `path` says."""
    recipe, state = _read(path)
    result = copy_of(model)
    try:
        with torch.no_grad():
            _rearrange(result, recipe, example)
            _calibrate(result, recipe, state)
    except CalibrationError as error:
        raise ConfigError(
            f"The model fails on the inputs of this check ({summarize(error.__cause__ or error)}). "
            "Give the model that was exported."
        ) from error
    except (AttributeError, LookupError, RuntimeError, TypeError, ConfigError) as error:
        raise ConfigError(
            f"This INT8 deployment was made from a model with other layers ({summarize(error)}). "
            "Give the model that was exported."
        ) from error
    return result


def _rearrange(model: nn.Module, recipe: Recipe, example: Sample) -> None:
    """Folding keeps the exported model's results, but could make another model look like it."""
    before = example.run(model) if recipe.folds or recipe.rescalings else None
    for module in list(model.modules()):
        conversion.convert_layer(module)
    for conv, norm in recipe.folds:
        conversion.fold_norm(
            model, conversion.convolution_at(model, conv), model.get_submodule(norm)
        )
    for step in recipe.rescalings:
        rescale(model, step)
    error = 0.0 if before is None else relative_error([before], [example.run(model)]).error
    if error > rounding_limit(model):
        raise ConfigError("its convolutions and BatchNorm layers are connected in another way")


def _calibrate(model: nn.Module, recipe: Recipe, state: Tensors) -> None:
    load_quantized_state(model, {**model.state_dict(), **state})
    layers = [m for m in model.modules() if isinstance(m, QuantLayer) and m.weight_quantizer.active]
    for layer in layers:
        if isinstance(layer.weight, nn.Parameter):  # a stored range would clip another's weights
            set_weight_range(layer)
    for name, correction in recipe.bias_corrections.items():
        bias = model.get_parameter(name)
        bias.add_(correction.to(bias))
    for layer in layers:
        snap_bias(layer)


def _read(path: Path) -> tuple[Recipe, Tensors]:
    """Return the recipe, and the entries of the `state_dict` that quantizers added."""
    with reading(path) as (steps, arrays):
        factors, corrections, state = (
            {
                key.removeprefix(prefix): torch.from_numpy(arrays[key])
                for key in arrays
                if key.startswith(prefix)
            }
            for prefix in ("factors:", "correction:", "state:")
        )
        folds = [(conv, norm) for conv, norm in steps["folds"]]
        rescalings = [Rescaling(name, to, factors[name]) for name, to in steps["rescalings"]]
    return Recipe(folds, rescalings, corrections), state


@contextlib.contextmanager
def reading(path: Path) -> Iterator[tuple[dict[str, Any], Mapping[str, np.ndarray]]]:
    """Yield a recipe's steps and arrays. What is wrong with them is raised as `ExportError`."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            steps = json.loads(arrays["steps"].item())
            if steps["format_version"] != FORMAT_VERSION:
                raise ExportError(
                    f"{path} has format {steps['format_version']}, and this mmrewrite reads format "
                    f"{FORMAT_VERSION}. Upgrade mmrewrite."
                )
            yield steps, arrays
    except RewriteError:
        raise
    except (OSError, EOFError, *_MALFORMED) as error:
        raise ExportError(
            f"{path} can't be read ({summarize(error)}). Copy the whole work directory again, or "
            "check with the quantized model."
        ) from error
