"""`partition_config`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmrewrite.config import values
from mmrewrite.config.ir import parse_dynamic_axes, stem_of
from mmrewrite.errors import ConfigError

_KEYS = ("save_file", "start", "end", "dynamic_axes", "input_names", "output_names")
_PLACE = re.compile(r"(?P<name>[^\[\]:]+?)(?:\[(?P<index>\d{1,9})\])?(?::(?P<side>input|output))?")


@dataclass(frozen=True)
class Place:
    """The input or output `side` of one call of a mark or submodule. The model's name is empty."""

    name: str
    index: int
    side: str

    def __str__(self) -> str:
        index = f"[{self.index}]" if self.index else ""
        return f"{self.name}{index}:{self.side}" if self.name else f"the model's {self.side}"


@dataclass(frozen=True)
class PartConfig:
    where: str
    stem: str
    start: tuple[Place, ...]
    end: tuple[Place, ...]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    dynamic_axes: Any  # read once the part's names are known

    def axes_for(self, names: list[str]) -> dict[str, dict[int, Any]]:
        return parse_dynamic_axes(self.dynamic_axes, f"{self.where}.dynamic_axes", names) or {}


def parse_partition(given: Mapping[str, Any]) -> list[PartConfig]:
    """Return the parts, which are none if `apply_marks` is off."""
    options = values.mapping(given, "partition_config", ("type", "apply_marks", "partition_cfg"))
    if values.flag(options.get("apply_marks"), "partition_config.apply_marks") is False:
        return []
    listed, where = options.get("partition_cfg"), "partition_config.partition_cfg"
    listed = [listed] if isinstance(listed, Mapping) else listed
    if not isinstance(listed, (list, tuple)) or not listed:
        raise values.wrong(where, "a list of dicts with save_file, start and end", listed)
    parts = [_part(item, f"{where}[{index}]", f"part{index}") for index, item in enumerate(listed)]
    stem, count = Counter(part.stem.casefold() for part in parts).most_common(1)[0]
    if count > 1:
        raise ConfigError(f"{where} has two parts named {stem!r}. Give each its own save_file.")
    return parts


def _part(given: Any, where: str, default_stem: str) -> PartConfig:
    options = values.mapping(given, where, _KEYS)
    file = options.get("save_file")
    inputs, outputs = (
        values.names(options.get(key), f"{where}.{key}") for key in ("input_names", "output_names")
    )
    if len({*inputs, *outputs}) < len(inputs) + len(outputs):
        raise ConfigError(f"{where} gives one name to two inputs or outputs. Rename one.")
    return PartConfig(
        where,
        default_stem if file is None else stem_of(file, f"{where}.save_file"),
        _places(options.get("start"), f"{where}.start", "input"),
        _places(options.get("end"), f"{where}.end", "output"),
        inputs,
        outputs,
        options.get("dynamic_axes"),
    )


def _places(given: Any, where: str, side: str) -> tuple[Place, ...]:
    """A number is a child of a `Sequential`, which YAML and the command line leave unquoted."""
    items = given if isinstance(given, (list, tuple)) else [] if given is None else [given]
    places = []
    for text in values.names([str(item) if type(item) is int else item for item in items], where):
        found = _PLACE.fullmatch(text)
        if found is None:
            raise values.wrong(where, "like 'backbone', 'name:input' or 'name[1]:output'", text)
        places.append(Place(found["name"], int(found["index"] or 0), found["side"] or side))
    return tuple(dict.fromkeys(places)) or (Place("", 0, side),)
