"""`backend_config`: precision, the backend's own settings, and the ranges of input shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from mmrewrite.backends.base import BuildOptions, get_backend
from mmrewrite.config import values
from mmrewrite.errors import ConfigError

Shape = tuple[int, ...]

_KEYS = ("type", "precision", "common_config", "model_inputs")
_COMMON_KEYS = ("precision", "fp16_mode", "int8_mode")
_BOUNDS = ("min_shape", "opt_shape", "max_shape")
# Keys in mmdeploy's configs. One that the backend has no use for is named, not refused.
_MMDEPLOY_KEYS = (
    "max_workspace_size",
    "use_vulkan",
    "mo_options",
    "explicit_quant_mode",
    "int8_param",
    "min_positive_val",
    "max_finite_val",
    "keep_io_types",
    "disable_shape_infer",
    "op_block_list",
    "node_block_list",
)


@dataclass(frozen=True)
class ShapeRange:
    """The smallest, the usual and the largest shape of one input."""

    min: Shape | None = None
    opt: Shape | None = None
    max: Shape | None = None


def parse_build(cfg: Any, backend: str, stem: str, ignored: list[str]) -> BuildOptions:
    """`settings` gets the keys of `backend_config` and `common_config` that the backend lists."""
    given = values.mapping(cfg.get("backend_config"), "backend_config")
    own = tuple(get_backend(backend).setting_names) if given.keys() - {"type", "precision"} else ()
    values.mapping(given, "backend_config", (*_KEYS, *own, *_MMDEPLOY_KEYS))
    common = values.mapping(
        given.get("common_config"),
        "backend_config.common_config",
        (*_COMMON_KEYS, *own, *_MMDEPLOY_KEYS),
    )
    merged = {**common, **{key: value for key, value in given.items() if value is not None}}
    ignored += [
        f"backend_config's {key}={merged[key]!r} is not acted on by the {backend} backend."
        for key in _MMDEPLOY_KEYS
        if key not in own and merged.get(key) is not None
    ]
    return BuildOptions(stem, precision_of(merged), {k: merged[k] for k in own if k in merged})


def precision_of(given: Mapping[str, Any]) -> str:
    modes = [
        mode
        for mode in ("int8", "fp16")  # both may be on, and then int8 is what is meant
        if values.flag(given.get(f"{mode}_mode"), f"backend_config.common_config.{mode}_mode")
    ]
    if given.get("precision") is None:
        return modes[0] if modes else BuildOptions.precision
    precision = values.text(given["precision"], "backend_config.precision").lower()
    if modes and precision not in ("int8", modes[0]):
        raise ConfigError(
            f"backend_config has precision={precision!r} and also {modes[0]}_mode=True. "
            "Give only one of them."
        )
    return precision


def parse_ranges(cfg: Any, input_names: Sequence[str], ignored: list[str]) -> dict[str, ShapeRange]:
    """Read `model_inputs[0]`. In mmdeploy, each later entry is for a later partition."""
    entries = values.mapping(cfg.get("backend_config"), "backend_config").get("model_inputs") or []
    entries = [entries] if isinstance(entries, Mapping) else entries
    if not isinstance(entries, (list, tuple)):
        raise values.wrong("backend_config.model_inputs", "a list of dicts", entries)
    partitioned = values.mapping(cfg.get("partition_config"), "partition_config").get("apply_marks")
    ranges: dict[str, ShapeRange] = {}
    for index, entry in enumerate(entries):
        where = f"backend_config.model_inputs[{index}]"
        for name, found in _entry(entry, where, input_names, ignored).items():
            if (partitioned and index) or ranges.setdefault(name, found) != found:
                ignored.append(f"The shapes of {name!r} in {where} are not acted on.")
    return ranges


def _entry(
    entry: object, where: str, input_names: Sequence[str], ignored: list[str]
) -> dict[str, ShapeRange]:
    given = values.mapping(entry, where, ("input_shapes", "opt_shapes"))
    usual = given.get("opt_shapes")
    if isinstance(usual, (list, tuple)):
        if len(usual) > len(input_names):
            raise ConfigError(f"{where}.opt_shapes is a list, so input_names must name each input.")
        usual = dict(zip(input_names, usual, strict=False))
    ranges = {}
    for name, sizes in values.mapping(usual, f"{where}.opt_shapes").items():
        shape = values.shape(sizes, f"{where}.opt_shapes.{name}", least=-1)
        if shape and -1 in shape:
            ignored.append(f"{where}.opt_shapes.{name} is not acted on, as it has a size of -1.")
        else:
            ranges[str(name)] = ShapeRange(opt=shape)
    for name, bounds in values.mapping(given.get("input_shapes"), f"{where}.input_shapes").items():
        ranges[str(name)] = _range(bounds, f"{where}.input_shapes.{name}")
    return ranges


def _range(bounds: object, where: str) -> ShapeRange:
    given = values.mapping(bounds, where, _BOUNDS)
    shapes = {key: values.shape(given.get(key), f"{where}.{key}") for key in _BOUNDS}
    present = [(key, shape) for key, shape in shapes.items() if shape is not None]
    for (low_key, low), (high_key, high) in pairwise(present):
        if len(low) != len(high) or any(a > b for a, b in zip(low, high, strict=True)):
            raise ConfigError(
                f"{where} has {low_key} {list(low)} and {high_key} {list(high)}. They need the "
                f"same number of axes, and no size of {low_key} may exceed that of {high_key}."
            )
    return ShapeRange(*shapes.values())
