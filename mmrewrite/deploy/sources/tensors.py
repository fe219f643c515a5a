"""Inputs saved as .npy, .npz, .pt or .safetensors."""

from __future__ import annotations

import warnings
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmrewrite.deploy.sources.base import Example
from mmrewrite.deploy.sources.checkpoints import read_tensors
from mmrewrite.errors import ConfigError, summarize

NUMPY_SUFFIXES = (".npy", ".npz")
TENSOR_SUFFIXES = (*NUMPY_SUFFIXES, ".pt", ".pth", ".safetensors")


def read_value(path: Path) -> Any:
    """Return a tensor, or tensors in lists and dicts."""
    return _read_numpy(path) if path.suffix.lower() in NUMPY_SUFFIXES else read_tensors(path)


def in_models_precision(value: Any, path: Path, module: Any) -> Any:
    """NumPy's default is float64, which a model with narrower weights nearly always rejects."""
    if isinstance(value, Mapping):
        return {key: in_models_precision(item, path, module) for key, item in value.items()}
    dtypes = [weight.dtype for weight in module.parameters() if weight.is_floating_point()]
    if value.dtype != torch.float64 or not dtypes or torch.float64 in dtypes:
        return value
    warnings.warn(
        f"{path} holds float64, and is read as {dtypes[0]}. A .pt file keeps its dtype.",
        stacklevel=2,
    )
    return value.to(dtypes[0])


def as_call(value: Any, path: Path, parameters: Collection[str]) -> Example:
    """Spread a file's content over the arguments of `forward`."""
    if isinstance(value, tuple) or (isinstance(value, list) and len(parameters) > 1):
        return Example(tuple(value))
    if not isinstance(value, Mapping):
        return Example((value,))
    if "args" in value and value.keys() <= {"args", "kwargs", "format_version"}:
        return Example(tuple(value["args"]), dict(value.get("kwargs") or {}))
    if value.keys() <= set(parameters):
        return Example((), {name: value[name] for name in parameters if name in value})
    unnamed = all(str(name).startswith("arr_") for name in value)
    if unnamed or (path.suffix.lower() == ".npz" and len(value) in (1, len(parameters))):
        if not unnamed and value.keys() & set(parameters):
            raise ConfigError(
                f"{path} holds {', '.join(value)}, but the model takes {', '.join(parameters)}."
            )
        return Example(tuple(value.values()))
    return Example((dict(value),)) if len(parameters) == 1 else Example((), dict(value))


def _read_numpy(path: Path) -> Any:
    def tensor(array: Any) -> torch.Tensor:
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))

    try:
        with open(path, "rb") as file:
            found = np.load(file, allow_pickle=False)
            if isinstance(found, np.ndarray):
                return tensor(found)
            return {name: tensor(found[name]) for name in found.files}
    except (OSError, EOFError, ValueError, TypeError, MemoryError, zipfile.BadZipFile) as error:
        detail = "" if "pickle" in str(error) else f" ({summarize(error, 150)})"
        raise ConfigError(
            f"{path} doesn't hold arrays of numbers{detail}. Write it with numpy.save or savez."
        ) from error
