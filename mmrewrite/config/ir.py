"""`onnx_config`, or `ir_config` in its place: the file's name, its inputs and its outputs."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import PureWindowsPath
from typing import Annotated, Any

from pydantic import AfterValidator, Field, WrapValidator

from mmrewrite.config import values
from mmrewrite.config.values import Dict, Flag, Integer, List, Name, Number, Positive, Section
from mmrewrite.errors import ConfigError

Bounds = tuple[float | None, float | None]

# mmdeploy hands these to torch.onnx.export. Each maps to what mmrewrite always does.
_FIXED = {
    "export_params": True,
    "keep_initializers_as_inputs": False,
    "verbose": False,
    "strip_doc_string": True,
    "do_constant_folding": True,
}
_LONGEST_STEM = 200  # bytes; file systems allow 255, and backends add suffixes


def _stem(name: str) -> str:
    """Return the file's name without its extension, which is the backend's to choose."""
    path = PureWindowsPath(name)  # knows both separators, and drives
    if path.anchor or len(path.parts) != 1 or not path.name.strip("."):
        raise ValueError(
            f"is {name!r}, which is not directly inside the work directory. "
            "Give a plain file name such as 'end2end.onnx', and choose the folder with work_dir."
        )
    stem = re.sub(r"(?<=.)\.[A-Za-z]\w*$", "", path.name)
    if not stem.isprintable() or stem.startswith(".") or len(stem.encode()) > _LONGEST_STEM:
        raise values.wrong("a short file name that doesn't start with a dot", name)
    return stem


def _width_and_height(sizes: tuple[int, ...]) -> tuple[int, ...]:
    if len(sizes) != 2:
        raise values.wrong("[width, height]", list(sizes))
    return sizes


def _bounds(pair: object, validate: Callable[[object], Bounds]) -> Bounds:
    """None, or an infinity, leaves that side open."""
    if not isinstance(pair, (list, tuple)) or len(pair) != 2:
        raise values.wrong("a pair (least, greatest)", pair)
    low, high = validate(pair)
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if not low <= high or low == math.inf or high == -math.inf:
        raise values.wrong("a pair with the least value first", pair)
    return None if low == -math.inf else low, None if high == math.inf else high


@dataclass(frozen=True)
class _BoundedAxis(Section):
    name: Name
    min: values.Count | None = None
    max: Positive | None = None
    multiple_of: Positive | None = None

    def check(self) -> None:
        if self.min and self.max and self.min > self.max:
            raise ValueError(f"has min {self.min} above max {self.max}.")


def _axis(given: object, validate: Callable[[object], _BoundedAxis]) -> object:
    """An axis is a name, an `Axis`, or a dict with the keys of one."""
    if isinstance(given, Mapping):
        return {key: item for key, item in asdict(validate(given)).items() if item is not None}
    return given if hasattr(given, "multiple_of") else values.name(given)


Stem = Annotated[Name, AfterValidator(_stem)]
_ImageSize = Annotated[values.Shape[Positive], AfterValidator(_width_and_height)]
_ValueRanges = Dict[Name, Annotated[tuple[Number | None, Number | None], WrapValidator(_bounds)]]
_Axes = Dict[Integer, Annotated[_BoundedAxis, WrapValidator(_axis)]]


def require_distinct(names: Sequence[str]) -> None:
    """For `Section.check`: refuse a name that two of a file's inputs and outputs share."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"gives the name {name!r} to two inputs or outputs. Rename one.")


@dataclass(frozen=True)
class IrConfig(Section):
    """`dynamic_axes` is {input or output name: {axis: a name, or a dict with Axis's keys}}."""

    opset_version: Annotated[Integer, Field(ge=7)] | None = None
    input_names: List[Name] = ()
    output_names: List[Name] = ()
    dynamic_axes: Mapping[str, Mapping[int, Any]] | None = None
    input_shape: _ImageSize | None = None  # width, height
    optimize: Flag = True
    stem: Stem = field(default="end2end", metadata={"alias": "save_file"})
    ignored_inputs: List[Name] = ()  # keywords that the runner accepts and drops
    value_ranges: _ValueRanges = field(default_factory=dict)
    narrow: Flag | None = None  # deliver a file that is right on part of the size range only
    stateful: Flag = False  # carry what the model keeps between calls, as inputs and outputs
    single_file: Flag | None = None  # keep the weights in the ONNX file; the default with a task

    other_keys = ("type", *_FIXED)

    def check(self) -> None:
        require_distinct(self.input_names + self.output_names)


def parse_ir(cfg: Any, ignored: list[str]) -> IrConfig:
    """Read both sections as one, and add a sentence to `ignored` for each key not acted on."""
    where = "onnx_config"
    given: dict[str, Any] = {}
    for key in ("onnx_config", "ir_config"):  # a base may hold one, and the user's file the other
        if found := values.mapping(cfg.get(key), key, IrConfig.known_keys()):
            where, given = key, {**given, **found}
    for key, always in _FIXED.items():
        if given.get(key) is not None and values.flag(given[key], f"{where}.{key}") != always:
            ignored.append(f"{where}.{key}={given[key]} is not acted on.")
    axes = given.pop("dynamic_axes", None)
    ir = IrConfig.read(given, where)
    if axes is None:
        return ir
    names = ir.input_names + ir.output_names
    return replace(ir, dynamic_axes=parse_dynamic_axes(axes, f"{where}.dynamic_axes", names))


def parse_value_ranges(given: object, where: str) -> dict[str, Bounds]:
    """Read {input name: (least, greatest)}. An open side becomes None."""
    return values.read(_ValueRanges, given, where)


def parse_dynamic_axes(
    given: object, where: str, names: Sequence[str]
) -> dict[str, dict[int, Any]]:
    """Return the axes by tensor name. A list has one entry for each of `names`, in order."""
    if isinstance(given, (list, tuple)):
        if len(given) > len(names):
            raise ConfigError(
                f"{where} is a list of {len(given)}, but input_names and output_names hold "
                f"{len(names)} names. Name them all, or give a dict by name."
            )
        given = dict(zip(names, given, strict=False))
    found = {}
    for key, axes in values.mapping(given, where).items():
        if axes is None:
            continue
        name = values.name(key, f"A key of {where}")
        if isinstance(axes, (list, tuple)):  # numbers alone
            prefix = re.sub(r"\W", "_", str(key))
            numbers = values.read(List[Integer], axes, f"{where}.{name}")
            axes = {n: f"{prefix}_axis_{n}".replace("-", "last_") for n in numbers}
        found[name] = values.read(_Axes, axes, f"{where}.{name}")
    return found
