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
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

import mmrewrite
from mmrewrite.backends.base import get_backend
from mmrewrite.config import parse_config, read_config, values
from mmrewrite.config.model import ModelSpec
from mmrewrite.config.parse import named_modules
from mmrewrite.config.values import Dict, List, Name, Positive, Section
from mmrewrite.core.conditions import installed_version
from mmrewrite.core.plugins import installed_plugins
from mmrewrite.deploy.sources.checkpoints import checkpoint_files
from mmrewrite.errors import ConfigError, did_you_mean

DEFAULT_TIMEOUT = 900.0
MOST_CELLS = 10_000

_AXES = ("model", "backend", "precision")
_LIBRARIES = ("torch", "torchvision", "onnxscript", "timm", "transformers")


@dataclass(frozen=True)
class Cell:
    """One model, backend and precision, with the `arguments` of its `mmrewrite deploy`.

    `fingerprint` changes with anything that could change the outcome. `skip` says why it can't run.
    """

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
class _Row(ModelSpec):
    name: Any = None
    dynamic_axes: List[Name] = ()
    cfg_options: Dict[Any, Any] = field(default_factory=dict)
    timeout: Any = None

    @property
    def label(self) -> str:
        return values.name(str(self.model if self.name is None else self.name), "Each model's name")

    def check(self) -> None:
        if self.model is None:
            raise ValueError("names no model. Give `model`, as for --model.")


def _as_row(entry: object) -> object:
    return {"model": entry} if isinstance(entry, str) else entry


@dataclass(frozen=True)
class _Matrix(Section):
    models: Annotated[List[Annotated[_Row, BeforeValidator(_as_row)]], Field(min_length=1)]
    backends: Annotated[List[Name], Field(min_length=1)]
    precisions: List[Name] = ()
    exclude: Any = None
    timeout: Any = None
    cfg_options: Dict[Any, Any] = field(default_factory=dict)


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
    """Return the file's cells, with their work directories under `folder`.

    Paths in the file are relative to it. All of it is checked before anything runs.
    """
    given = values.mapping(read_config(file).to_dict(), str(file), _Matrix.known_keys())
    matrix, home = _Matrix.read(given, ""), file.absolute().parent
    precisions = [name.lower() for name in matrix.precisions]
    if len(matrix.models) * len(matrix.backends) * max(len(precisions), 1) > MOST_CELLS:
        raise ConfigError(f"{file} has more than {MOST_CELLS:,} cells. Split it.")
    columns = [column for name in matrix.backends for column in _columns(name, precisions, home)]
    _require_distinct([row.label for row in matrix.models], "models")
    _require_distinct([f"{each.label} {each.precision}" for each in columns], "backends")
    flags = ["--trust-code"] if trust_code else []
    cells = []
    for row, column in itertools.product(matrix.models, columns):
        arguments = (*_arguments(row, column, matrix.cfg_options), *flags)
        limits = (timeout, row.timeout, matrix.timeout, DEFAULT_TIMEOUT)
        limit = _seconds(next(limit for limit in limits if limit is not None))
        state = repr((arguments, limit, column.state, _file_states(arguments, home)))
        place = folder / _slug(row.label) / _slug(f"{column.label}-{column.precision}")
        key = (row.label, column.label, column.precision)
        fingerprint = hashlib.sha256(state.encode()).hexdigest()
        cells.append(Cell(*key, arguments, home, place, limit, fingerprint, column.skip))
    return _without_excluded(cells, matrix.exclude or ())


def _columns(name: str, precisions: Sequence[str], home: Path) -> list[_Column]:
    is_file = os.path.isfile(home / name)
    config = parse_config(home / name if is_file else name)
    backend = get_backend(config.backend)
    packages = (*_LIBRARIES, *backend.requires, *(each.package for each in installed_plugins()))
    versions = [mmrewrite.__version__, *map(installed_version, packages)]
    modules = [sys.modules.get(module) for module, _, _ in named_modules(config.raw)]
    rules = _states([Path(getattr(module, "__file__", None) or "") for module in modules])
    state = repr((config.raw.to_dict(), versions, rules))  # rules may read any key
    columns = []
    for precision in precisions or [config.build.precision]:
        if precision not in (
            *backend.precisions,
            "fp32",
            "fp16",
            "bf16",
            "int8",
            "int8_weights",
            "int4",
        ):
            hint = did_you_mean(precision, backend.precisions)
            raise ConfigError(f"There is no precision {precision!r}.{hint}")
        lacks = f"The {config.backend} backend has no precision {precision}."
        skip = backend.why_unavailable() or (None if precision in backend.precisions else lacks)
        columns.append(_Column(Path(name).stem if is_file else name, name, precision, skip, state))
    return columns


def _arguments(row: _Row, column: _Column, shared: Mapping[str, Any]) -> list[str]:
    options = {**shared, **row.cfg_options, "backend_config.precision": column.precision}
    given: dict[str, Sequence[str | None]] = {
        "--model": [row.model],
        "--checkpoint": [row.checkpoint],
        "--checkpoint-key": [row.checkpoint_key],
        "--input": row.written_inputs(),
        "--dynamic-axes": row.dynamic_axes,
        "--model-options": [f"{key}={value!r}" for key, value in row.model_options.items()],
        "--cfg-options": [f"{key}={value!r}" for key, value in options.items()],
    }
    pairs = ((flag, item) for flag, items in given.items() for item in items if item is not None)
    return [column.config, *(f"{flag}={item}" for flag, item in pairs)]


def _file_states(arguments: Sequence[str], home: Path) -> list[tuple[str, int, int]]:
    """The size and time of each file that an argument names, and of a checkpoint's shards."""
    names = {part for text in arguments for part in (*text.split("="), *re.split("[=:]", text))}
    paths = [home / name for name in sorted(names)]
    for flag, _, name in (text.partition("=") for text in arguments):
        if flag == "--checkpoint":
            with contextlib.suppress(ConfigError):  # the cell will say what is wrong
                paths += [file for file in checkpoint_files(home / name) if file not in paths]
    return _states(paths)


def _states(paths: Sequence[Path]) -> list[tuple[str, int, int]]:
    found = [(path.name, path.stat()) for path in paths if os.path.isfile(path)]
    return [(name, status.st_size, status.st_mtime_ns) for name, status in found]


def _seconds(limit: object) -> float:
    if isinstance(limit, float) and 0 < limit < float("inf"):
        return limit
    return float(values.read(Positive, limit, "timeout"))


def _slug(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name).strip(".-")[:100].lower() or "model"


def _require_distinct(names: Sequence[str], where: str) -> None:
    for slug, count in Counter(map(_slug, names)).items():
        if count > 1:
            raise ConfigError(
                f"Two entries of {where} would share the folder {slug!r}. Rename one."
            )


def _without_excluded(cells: list[Cell], patterns: object) -> list[Cell]:
    excluded: set[Cell] = set()
    for index, pattern in enumerate(values.read(List[Any], patterns, "exclude")):
        wanted = values.mapping(pattern, f"exclude[{index}]", _AXES).items()
        matching = {c for c in cells if all(getattr(c, axis) == value for axis, value in wanted)}
        if not matching:
            raise ConfigError(f"exclude[{index}], {dict(wanted)}, matches no cell.")
        excluded |= matching
    return [cell for cell in cells if cell not in excluded]
