"""Read a matrix file into cells, each of which is one `mmrewrite deploy` command."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mmrewrite
from mmrewrite.backends.base import get_backend
from mmrewrite.config import parse_config, read_config, values
from mmrewrite.core.conditions import installed_version
from mmrewrite.core.plugins import installed_plugins
from mmrewrite.deploy.model_spec import written_inputs
from mmrewrite.deploy.sources.checkpoints import checkpoint_files
from mmrewrite.errors import ConfigError, did_you_mean

DEFAULT_TIMEOUT = 900.0
MOST_CELLS = 10_000

_KEYS = ("models", "backends", "precisions", "exclude", "timeout", "cfg_options")
_MODEL_KEYS = (
    *("model", "name", "checkpoint", "checkpoint_key", "inputs", "dynamic_axes"),
    *("model_options", "cfg_options", "timeout"),
)
_AXES = ("model", "backend", "precision")
_LIBRARIES = ("torch", "torchvision", "onnxscript", "timm", "transformers")


@dataclass(frozen=True)
class Cell:
    """`fingerprint` changes with anything that could change the outcome. `skip` is a reason."""

    model: str
    backend: str
    precision: str
    arguments: tuple[str, ...]
    cwd: Path
    work_dir: Path
    timeout: float
    fingerprint: str
    skip: str | None = None


@dataclass(frozen=True)
class _Column:
    label: str
    config: str
    precision: str
    skip: str | None
    state: str


def read_matrix(
    file: Path, folder: Path, timeout: float | None = None, trust_code: bool = False
) -> list[Cell]:
    """Paths in the file are relative to it. All of it is checked before anything runs."""
    given = values.mapping(read_config(file).to_dict(), str(file), _KEYS)
    home = file.absolute().parent
    models = [_model(entry, index) for index, entry in enumerate(_listed(given, "models"))]
    precisions = [name.lower() for name in values.names(given.get("precisions"), "precisions")]
    backends = values.names(_listed(given, "backends"), "backends")
    if len(models) * len(backends) * max(len(precisions), 1) > MOST_CELLS:
        raise ConfigError(f"{file} has more than {MOST_CELLS:,} cells. Split it.")
    columns = [column for name in backends for column in _columns(name, precisions, home)]
    _require_distinct([model["name"] for model in models], "models")
    _require_distinct([f"{each.label} {each.precision}" for each in columns], "backends")
    flags = ["--trust-code"] if trust_code else []
    cells = []
    for model, column in itertools.product(models, columns):
        arguments = (*_arguments(model, column, given.get("cfg_options")), *flags)
        limits = (timeout, model.get("timeout"), given.get("timeout"), DEFAULT_TIMEOUT)
        limit = _seconds(next(limit for limit in limits if limit is not None))
        state = repr((arguments, limit, column.state, _file_states(arguments, home)))
        place = folder / _slug(model["name"]) / _slug(f"{column.label}-{column.precision}")
        key = (model["name"], column.label, column.precision)
        fingerprint = hashlib.sha256(state.encode()).hexdigest()
        cells.append(Cell(*key, arguments, home, place, limit, fingerprint, column.skip))
    return _without_excluded(cells, given.get("exclude") or [])


def _listed(given: Mapping[str, Any], key: str) -> Sequence[Any]:
    found = [given[key]] if isinstance(given.get(key), str) else given.get(key)
    if not isinstance(found, (list, tuple)) or not found:
        raise values.wrong(key, "a list with at least one entry", found)
    return found


def _model(entry: object, index: int) -> dict[str, Any]:
    where = f"models[{index}]"
    model = values.mapping(
        {"model": entry} if isinstance(entry, str) else entry, where, _MODEL_KEYS
    )
    spec = values.text(model.get("model"), f"{where}.model")
    return {**model, "model": spec, "name": values.text(str(model.get("name", spec)), where)}


def _columns(name: str, precisions: Sequence[str], home: Path) -> list[_Column]:
    is_file = os.path.isfile(home / name)
    config = parse_config(home / name if is_file else name)
    backend = get_backend(config.backend)
    packages = (*_LIBRARIES, *backend.requires, *(each.package for each in installed_plugins()))
    versions = [mmrewrite.__version__, *map(installed_version, packages)]
    state = repr((config.raw.to_dict(), versions, _imported_states(config.raw)))
    columns = []
    for precision in precisions or [config.build.precision]:
        if precision not in (*backend.precisions, "fp32", "fp16", "bf16", "int8"):
            hint = did_you_mean(precision, backend.precisions)
            raise ConfigError(f"There is no precision {precision!r}.{hint}")
        lacks = f"The {config.backend} backend has no precision {precision}."
        skip = backend.why_unavailable() or (None if precision in backend.precisions else lacks)
        columns.append(_Column(Path(name).stem if is_file else name, name, precision, skip, state))
    return columns


def _arguments(model: Mapping[str, Any], column: _Column, shared: object) -> list[str]:
    options = {
        **values.mapping(shared, "cfg_options"),
        **values.mapping(model.get("cfg_options"), "cfg_options"),
        "backend_config.precision": column.precision,
    }
    checkpoint, key = model.get("checkpoint"), model.get("checkpoint_key")
    given = {
        "--model": [model["model"]],
        "--checkpoint": [] if checkpoint is None else [values.text(checkpoint, "checkpoint")],
        "--checkpoint-key": [] if key is None else [values.text(key, "checkpoint_key")],
        "--input": written_inputs(model.get("inputs")),
        "--dynamic-axes": values.names(model.get("dynamic_axes"), "dynamic_axes"),
        "--model-options": _pairs(values.mapping(model.get("model_options"), "model_options")),
        "--cfg-options": _pairs(options),
    }
    return [column.config, *(f"{flag}={item}" for flag, items in given.items() for item in items)]


def _pairs(options: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value!r}" for key, value in options.items()]


def _file_states(arguments: Sequence[str], home: Path) -> list[tuple[str, int, int]]:
    """The size and time of each file that an argument names, and of a checkpoint's shards."""
    names = {part for text in arguments for part in (*text.split("="), *re.split("[=:]", text))}
    paths = [home / name for name in sorted(names)]
    for flag, _, name in (text.partition("=") for text in arguments):
        if flag == "--checkpoint":
            with contextlib.suppress(ConfigError):  # the cell will say what is wrong
                paths += [file for file in checkpoint_files(home / name) if file not in paths]
    return _states(paths)


def _imported_states(cfg: Any) -> list[tuple[str, int, int]]:
    """Likewise for the modules that hold the user's rules."""
    listed = [
        *values.names((cfg.get("custom_imports") or {}).get("imports"), "custom_imports"),
        *values.names((cfg.get("codebase_config") or {}).get("module"), "codebase_config"),
    ]
    return _states(
        [Path(getattr(sys.modules.get(name), "__file__", None) or "") for name in listed]
    )


def _states(paths: Sequence[Path]) -> list[tuple[str, int, int]]:
    found = [(path.name, path.stat()) for path in paths if os.path.isfile(path)]
    return [(name, status.st_size, status.st_mtime_ns) for name, status in found]


def _seconds(limit: object) -> float:
    if isinstance(limit, float) and 0 < limit < float("inf"):
        return limit
    return float(values.integer(limit, "timeout", least=1))


def _slug(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name).strip(".-")[:100].lower() or "model"


def _require_distinct(names: Sequence[str], where: str) -> None:
    for slug, count in Counter(map(_slug, names)).items():
        if count > 1:
            raise ConfigError(
                f"Two entries of {where} would share the folder {slug!r}. Rename one."
            )


def _without_excluded(cells: list[Cell], patterns: object) -> list[Cell]:
    if not isinstance(patterns, (list, tuple)):
        raise values.wrong("exclude", "a list of dicts", patterns)
    excluded: set[Cell] = set()
    for index, pattern in enumerate(patterns):
        wanted = values.mapping(pattern, f"exclude[{index}]", _AXES).items()
        matching = {c for c in cells if all(getattr(c, axis) == value for axis, value in wanted)}
        if not matching:
            raise ConfigError(f"exclude[{index}], {dict(wanted)}, matches no cell.")
        excluded |= matching
    return [cell for cell in cells if cell not in excluded]
