"""Read tensors from a file without running anything in it, and fit them to a model."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmrewrite.errors import ConfigError, did_you_mean, summarize

if TYPE_CHECKING:
    from torch import nn

_WRAPPERS = ("state_dict", "model_state_dict", "model", "module", "net", "weights")
_SHOWN = 5
# Training loops save these beside the weights. `weights_only` refuses them, so each is read as an
# inert stand-in.
_TRAINING_RECORDS = (
    "mmengine.logging.history_buffer.HistoryBuffer",
    "argparse.Namespace",
    "builtins.getattr",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{c}.multiarray.{f}" for c in ("core", "_core") for f in ("_reconstruct", "scalar")),
)


class _StandIn:
    def __init__(self, *args: object):
        pass

    def __setstate__(self, state: object) -> None:
        pass


def require_file(path: Path, what: str) -> None:
    if os.path.isdir(path):
        raise ConfigError(f"The {what} {str(path)!r} is a folder. Name a file in it.")
    if not os.path.isfile(path):
        beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        raise ConfigError(f"There is no {what} {str(path)!r}.{did_you_mean(path.name, beside)}")


def read_tensors(path: Path, stand_ins: Sequence[str] = ()) -> Any:
    """Read safetensors, or what `torch.save` wrote, onto the CPU."""
    import torch
    from safetensors.torch import load_file

    try:
        with open(path, "rb") as file:
            start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise ConfigError(f"{path} is a Git LFS pointer. Fetch the file with: git lfs pull")
        if start[8:9] == b"{":
            return load_file(path)
        with torch.serialization.safe_globals([(_StandIn, name) for name in stand_ins]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(_why_unreadable(path, error)) from error


def _why_unreadable(path: Path, error: Exception) -> str:
    if pickled := re.search(r"GLOBAL (\S+)|(TorchScript) archive", str(error)):
        return (
            f"{path} holds more than tensors ({pickled[1] or pickled[2]}), and reading that could "
            "run code. Save only tensors, as with torch.save(model.state_dict(), file)."
        )
    detail = "" if "weights_only" in str(error) else f" ({summarize(error, 150)})"
    return f"{path} is damaged, or was not written by torch.save or safetensors{detail}."


def read_weights(path: Path) -> dict[str, Any]:
    import torch

    require_file(path, "checkpoint")
    found = read_tensors(path, _TRAINING_RECORDS)
    while isinstance(found, Mapping):
        wrapper = next((key for key in _WRAPPERS if isinstance(found.get(key), Mapping)), None)
        if wrapper is None and any(isinstance(value, torch.Tensor) for value in found.values()):
            return found if isinstance(found, dict) else dict(found)
        if wrapper is None:
            break
        found = found[wrapper]
    holds = f"the keys {_some(list(found))}" if isinstance(found, Mapping) else type(found).__name__
    raise ConfigError(f"{path} holds no state dict, only {holds}. Save model.state_dict().")


def fit_weights(module: nn.Module, weights: Mapping[str, Any], file: str) -> None:
    """Load every weight, or refuse and name the keys that don't fit."""
    import torch

    own = module.state_dict(keep_vars=True)
    weights = _without_prefixes(weights, own)
    misshapen = {
        key: f"{key} is {list(getattr(value, 'shape', ()))}, not {list(own[key].shape)}"
        for key, value in weights.items()
        if isinstance(own.get(key), torch.Tensor)
        and not torch.nn.parameter.is_lazy(own[key])
        and getattr(value, "shape", None) != own[key].shape
    }
    for key in misshapen:
        del weights[key]
    try:
        missing, unexpected = module.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        raise ConfigError(f"{file} doesn't fit the model: {summarize(error)}") from error
    loaded = {id(own[key]) for key in weights if key in own}  # safetensors keeps one of tied keys
    problems = {
        "Wrong shape": list(misshapen.values()),
        "Missing": [k for k in missing if k not in misshapen and id(own.get(k)) not in loaded],
        "Not in the model": unexpected,
    }
    if listed := " ".join(f"{label}: {_some(keys)}." for label, keys in problems.items() if keys):
        raise ConfigError(
            f"{file} doesn't fit the model. {listed} Check the model's name, and set its sizes "
            "with --model-options, such as num_classes=10."
        )


def _without_prefixes(weights: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Drop what DataParallel and torch.compile put into keys, unless the model has it too."""

    def plain(key: str) -> str:
        while key not in own and key.startswith(("module.", "_orig_mod.")):
            key = key.partition(".")[2]
        return key if key in own else key.replace("._orig_mod.", ".")

    return {plain(str(key)): value for key, value in weights.items()}


def _some(items: Sequence[object]) -> str:
    more = f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return "; ".join(map(str, items[:_SHOWN])) + more
