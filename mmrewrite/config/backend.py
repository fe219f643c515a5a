"""`backend_config`: precision, the backend's own settings, and the ranges of input shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated, Any

from pydantic import Field

from mmrewrite.backends.base import BuildOptions, get_backend
from mmrewrite.config import values
from mmrewrite.config.values import Count, Dict, Integer, List, Section, Shape
from mmrewrite.errors import ConfigError

_KEYS = ("type", "precision", "common_config", "model_inputs")
_COMMON_KEYS = ("precision", "fp16_mode", "int8_mode")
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
class ShapeRange(Section):
    """The smallest, the usual and the largest shape of one input."""

    min: Shape[Count] | None = field(default=None, metadata={"alias": "min_shape"})
    opt: Shape[Count] | None = field(default=None, metadata={"alias": "opt_shape"})
    max: Shape[Count] | None = field(default=None, metadata={"alias": "max_shape"})

    def check(self) -> None:
        present = [(f"{key}_shape", list(s)) for key, s in vars(self).items() if s is not None]
        for (low_key, low), (high_key, high) in pairwise(present):
            if len(low) != len(high) or any(a > b for a, b in zip(low, high, strict=True)):
                raise ValueError(
                    f"has {low_key} {low} and {high_key} {high}. They need the same number of "
                    f"axes, and no size of {low_key} may exceed that of {high_key}."
                )


@dataclass(frozen=True)
class _ModelInputs(Section):
    input_shapes: Dict[Any, ShapeRange] = field(default_factory=dict)
    opt_shapes: Any = None  # by name, or a list in the order of the inputs


_UsualShapes = Dict[Any, Shape[Annotated[Integer, Field(ge=-1)]] | None]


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
    """Return the precision that the keys of `backend_config` and `common_config` ask for."""
    modes = [
        mode
        for mode in ("int8", "fp16")  # both may be on, and then int8 is what is meant
        if given.get(f"{mode}_mode") is not None
        and values.flag(given[f"{mode}_mode"], f"backend_config.common_config.{mode}_mode")
    ]
    if given.get("precision") is None:
        return modes[0] if modes else BuildOptions.precision
    precision = values.name(given["precision"], "backend_config.precision").lower()
    if modes and precision not in ("int8", modes[0]):
        raise ConfigError(
            f"backend_config has precision={precision!r} and also {modes[0]}_mode=True. "
            "Give only one of them."
        )
    return precision


def parse_ranges(cfg: Any, input_names: Sequence[str], ignored: list[str]) -> dict[str, ShapeRange]:
    """Read `model_inputs[0]`. In mmdeploy, each later entry is for a later partition."""
    given = values.mapping(cfg.get("backend_config"), "backend_config").get("model_inputs")
    entries = values.read(List[_ModelInputs], given or (), "backend_config.model_inputs")
    partitioned = values.mapping(cfg.get("partition_config"), "partition_config").get("apply_marks")
    ranges: dict[str, ShapeRange] = {}
    for index, entry in enumerate(entries):
        where = f"backend_config.model_inputs[{index}]"
        usual = _usual_shapes(entry.opt_shapes, f"{where}.opt_shapes", input_names, ignored)
        for name, found in (usual | {str(k): v for k, v in entry.input_shapes.items()}).items():
            if (partitioned and index) or ranges.setdefault(name, found) != found:
                ignored.append(f"The shapes of {name!r} in {where} are not acted on.")
    return ranges


def _usual_shapes(
    given: object, where: str, input_names: Sequence[str], ignored: list[str]
) -> dict[str, ShapeRange]:
    if isinstance(given, (list, tuple)):
        if len(given) > len(input_names):
            raise ConfigError(f"{where} is a list, so input_names must name each input.")
        given = dict(zip(input_names, given, strict=False))
    ranges = {}
    for name, shape in values.read(_UsualShapes, given, where).items():
        if shape and -1 in shape:
            ignored.append(f"{where}.{name} is not acted on, as it has a size of -1.")
        else:
            ranges[str(name)] = ShapeRange(opt=shape)
    return ranges
