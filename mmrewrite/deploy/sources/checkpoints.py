"""Read tensors from a file, or from a checkpoint's shards, without running anything in them."""

from __future__ import annotations

import json
import os
import re
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmrewrite.errors import ConfigError, did_you_mean, summarize

# What is read in a folder, in order of preference.
_IN_A_FOLDER = (
    *("model.safetensors", "*.safetensors.index.json", "*.safetensors"),
    *("pytorch_model.bin", "*.index.json"),
)
_ATTRIBUTE_DICTS = tuple(  # Lightning's hyperparameters
    f"{module}.AttributeDict"
    for module in (
        *("lightning.fabric.utilities.data", "lightning_fabric.utilities.data"),
        *("lightning.pytorch.utilities.parsing", "pytorch_lightning.utilities.parsing"),
    )
)
_CONFIG_DICTS = ("mmengine.config.config.ConfigDict", "mmcv.utils.config.ConfigDict")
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


def read_tensors(path: Path, stand_ins: Mapping[str, type] | None = None) -> Any:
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
        allowed: list[Any] = [(kind, name) for name, kind in (stand_ins or {}).items()]
        with torch.serialization.safe_globals(allowed):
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


def read_checkpoint(path: Path) -> Any:
    """Read a file, the shards that an index lists, or the weights in a folder."""
    stand_ins: dict[str, type] = dict.fromkeys(_TRAINING_RECORDS, _StandIn)
    stand_ins |= dict.fromkeys(_ATTRIBUTE_DICTS + _CONFIG_DICTS, OrderedDict)
    first, *rest = (read_tensors(file, stand_ins) for file in checkpoint_files(path))
    if rest and not all(isinstance(shard, dict) for shard in (first, *rest)):
        raise ConfigError(f"A shard of {path} holds no state dict. Save the model again.")
    for shard in rest:
        first.update(shard)
    return first


def checkpoint_files(path: Path) -> list[Path]:
    """List the files that hold a checkpoint's tensors. Any one shard stands for them all."""
    if os.path.isdir(path):
        path = _weights_in(path)
    require_file(path, "checkpoint")
    index = path.with_name(re.sub(r"-\d+-of-\d+(\.\w+)$", r"\1.index.json", path.name))
    if index.suffix != ".json" or not index.is_file():
        return [path]
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        shards = [index.parent / name for name in names]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        shards = []
    if not shards:
        raise ConfigError(
            f"{index} is not an index of shards, with a weight_map. Name the weights' file."
        )
    for shard in shards:
        if not os.path.isfile(shard):
            raise ConfigError(f"{index} lists {shard.name}, which is missing. Copy every shard.")
    return shards if path == index or path in shards else [path]


def _weights_in(folder: Path) -> Path:
    found = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _IN_A_FOLDER)), [])
    if len(found) != 1:
        holds = ", ".join(file.name for file in found) or "no safetensors or index of shards"
        raise ConfigError(
            f"The checkpoint {str(folder)!r} is a folder with {holds}. Name a file in it."
        )
    return found[0]
