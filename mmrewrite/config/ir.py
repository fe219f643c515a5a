"""`onnx_config`, or `ir_config` in its place."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any

from mmrewrite.config import values
from mmrewrite.errors import ConfigError

_KEYS = (
    "type",
    "opset_version",
    "save_file",
    "input_names",
    "output_names",
    "dynamic_axes",
    "input_shape",
    "optimize",
    "ignored_inputs",
    "value_ranges",
    "narrow",
)
# mmdeploy hands these to torch.onnx.export. Each maps to what mmrewrite always does.
_FIXED = {
    "export_params": True,
    "keep_initializers_as_inputs": False,
    "verbose": False,
    "strip_doc_string": True,
    "do_constant_folding": True,
}
_BOUNDS = {"min": 0, "max": 1, "multiple_of": 1}  # and the least value of each
_LONGEST_STEM = 200  # bytes; file systems allow 255, and backends add suffixes


@dataclass(frozen=True)
class IrConfig:
    """`dynamic_axes` is {input or output name: {axis: a name, or a dict with Axis's keys}}."""

    opset_version: int | None = None
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()
    dynamic_axes: Mapping[str, Mapping[int, Any]] | None = None
    input_shape: tuple[int, int] | None = None  # width, height
    optimize: bool = True
    stem: str = "end2end"
    ignored_inputs: tuple[str, ...] = ()  # keywords that the runner accepts and drops
    value_ranges: Mapping[str, tuple[float | None, float | None]] = field(default_factory=dict)
    narrow: bool = False  # deliver a file that is right on part of the size range only


def parse_ir(cfg: Any, ignored: list[str]) -> IrConfig:
    where = "onnx_config"
    given: dict[str, Any] = {}
    for key in ("onnx_config", "ir_config"):  # a base may hold one, and the user's file the other
        if found := values.mapping(cfg.get(key), key, (*_KEYS, *_FIXED)):
            where, given = key, {**given, **found}
    for key, always in _FIXED.items():
        if values.flag(given.get(key), f"{where}.{key}") not in (None, always):
            ignored.append(f"{where}.{key}={given[key]} is not acted on.")
    inputs = values.names(given.get("input_names"), f"{where}.input_names")
    outputs = values.names(given.get("output_names"), f"{where}.output_names")
    if repeated := [name for name, count in Counter(inputs + outputs).items() if count > 1]:
        raise ConfigError(
            f"{where} gives the name {repeated[0]!r} to two inputs or outputs. Rename one."
        )
    opset = given.get("opset_version")
    return IrConfig(
        None if opset is None else values.integer(opset, f"{where}.opset_version", 7),
        inputs,
        outputs,
        parse_dynamic_axes(given.get("dynamic_axes"), f"{where}.dynamic_axes", inputs + outputs),
        _width_and_height(given.get("input_shape"), f"{where}.input_shape"),
        values.flag(given.get("optimize"), f"{where}.optimize") is not False,
        stem_of(given.get("save_file"), f"{where}.save_file"),
        values.names(given.get("ignored_inputs"), f"{where}.ignored_inputs"),
        parse_value_ranges(given.get("value_ranges"), f"{where}.value_ranges"),
        bool(values.flag(given.get("narrow"), f"{where}.narrow")),
    )


def parse_value_ranges(given: object, where: str) -> dict[str, tuple[float | None, float | None]]:
    """Read {input name: (least, greatest)}. None, or an infinity, leaves that side open."""
    ranges = {}
    for name, pair in values.mapping(given, where).items():
        if not isinstance(pair, (list, tuple)) or len(pair) != 2:
            raise values.wrong(f"{where}.{name}", "a pair (least, greatest)", pair)
        low, high = (
            open_end if end is None else values.number(end, f"{where}.{name}")
            for end, open_end in zip(pair, (-math.inf, math.inf), strict=True)
        )
        if not low <= high or low == math.inf or high == -math.inf:
            raise values.wrong(f"{where}.{name}", "a pair with the least value first", pair)
        ranges[values.text(name, f"A key of {where}")] = (
            None if low == -math.inf else low,
            None if high == math.inf else high,
        )
    return ranges


def stem_of(save_file: object, where: str) -> str:
    """Return the file's name without its extension, which is the backend's to choose."""
    if save_file is None:
        return IrConfig.stem
    name = values.text(save_file, where)
    path = PureWindowsPath(name)  # knows both separators, and drives
    if path.anchor or len(path.parts) != 1 or not path.name.strip("."):
        raise ConfigError(
            f"{where} is {name!r}, which is not directly inside the work directory. "
            "Give a plain file name such as 'end2end.onnx', and choose the folder with work_dir."
        )
    stem = re.sub(r"(?<=.)\.[A-Za-z]\w*$", "", path.name)
    if not stem.isprintable() or stem.startswith(".") or len(stem.encode()) > _LONGEST_STEM:
        raise values.wrong(where, "a short file name that doesn't start with a dot", name)
    return stem


def parse_dynamic_axes(
    given: object, where: str, names: Sequence[str]
) -> dict[str, dict[int, Any]] | None:
    if given is None:
        return None
    if isinstance(given, (list, tuple)):
        if len(given) > len(names):
            raise ConfigError(
                f"{where} is a list of {len(given)}, but input_names and output_names hold "
                f"{len(names)} names. Name them all, or give a dict by name."
            )
        given = dict(zip(names, given, strict=False))
    return {
        values.text(name, f"A key of {where}"): _axes(axes, f"{where}.{name}", str(name))
        for name, axes in values.mapping(given, where).items()
        if axes is not None
    }


def _axes(given: object, where: str, tensor: str) -> dict[int, Any]:
    if isinstance(given, (list, tuple)):
        prefix = re.sub(r"\W", "_", tensor)
        numbers = [values.integer(number, f"An axis of {where}") for number in given]
        return {n: f"{prefix}_axis_{n}".replace("-", "last_") for n in numbers}
    return {
        values.integer(number, f"An axis of {where}"): _axis(axis, f"{where}.{number}")
        for number, axis in values.mapping(given, where).items()
    }


def _axis(given: object, where: str) -> Any:
    if not isinstance(given, Mapping):
        return given if hasattr(given, "multiple_of") else values.text(given, where)
    keys = values.mapping(given, where, ("name", *_BOUNDS))
    bounds = {
        key: values.integer(keys[key], f"{where}.{key}", least)
        for key, least in _BOUNDS.items()
        if keys.get(key) is not None
    }
    if "max" in bounds and bounds.get("min", 0) > bounds["max"]:
        raise ConfigError(f"{where} has min {bounds['min']} above max {bounds['max']}.")
    return {"name": values.text(keys.get("name"), f"{where}.name"), **bounds}


def _width_and_height(given: object, where: str) -> tuple[int, int] | None:
    sizes = values.shape(given, where, least=1)
    if sizes is None:
        return None
    if len(sizes) != 2:
        raise values.wrong(where, "[width, height]", given)
    return sizes[0], sizes[1]
