"""`partition_config`: the parts into which a model is cut."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import PlainValidator

from mmrewrite.config import values
from mmrewrite.config.ir import Stem, parse_dynamic_axes, require_distinct
from mmrewrite.config.values import List, Name, Section
from mmrewrite.errors import ConfigError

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


def _places(given: object, side: str) -> tuple[Place, ...]:
    """A number is a child of a `Sequential`, which YAML and the command line leave unquoted."""
    places = []
    for item in given if isinstance(given, (list, tuple)) else [given]:
        found = _PLACE.fullmatch(str(item) if type(item) is int else values.name(item))
        if found is None:
            raise values.wrong("like 'backbone', 'name:input' or 'name[1]:output'", item)
        places.append(Place(found["name"], int(found["index"] or 0), found["side"] or side))
    return tuple(dict.fromkeys(places)) or (Place("", 0, side),)


_Start = Annotated[tuple[Place, ...], PlainValidator(lambda given: _places(given, "input"))]
_End = Annotated[tuple[Place, ...], PlainValidator(lambda given: _places(given, "output"))]


@dataclass(frozen=True)
class PartConfig(Section):
    """One entry of `partition_cfg`. By default it runs from the model's input to its output."""

    stem: Stem = field(default="", metadata={"alias": "save_file"})
    start: _Start = (Place("", 0, "input"),)
    end: _End = (Place("", 0, "output"),)
    input_names: List[Name] = ()
    output_names: List[Name] = ()
    dynamic_axes: Any = None  # read once the part's names are known
    where: str = field(default="", metadata={"alias": None})  # its path in the config

    def check(self) -> None:
        require_distinct(self.input_names + self.output_names)

    def axes_for(self, names: list[str]) -> dict[str, dict[int, Any]]:
        """Return the part's dynamic axes, given the names of its inputs and then its outputs."""
        return parse_dynamic_axes(self.dynamic_axes, f"{self.where}.dynamic_axes", names)


def parse_partition(given: Mapping[str, Any]) -> list[PartConfig]:
    """Return the parts, which are none if `apply_marks` is off."""
    options = values.mapping(given, "partition_config", ("type", "apply_marks", "partition_cfg"))
    apply = options.get("apply_marks")
    if apply is not None and not values.flag(apply, "partition_config.apply_marks"):
        return []
    listed, where = options.get("partition_cfg"), "partition_config.partition_cfg"
    parts = [
        replace(part, where=f"{where}[{index}]", stem=part.stem or f"part{index}")
        for index, part in enumerate(values.read(List[PartConfig], listed, where))
    ]
    if not parts:
        raise values.wrong("a list of dicts with save_file, start and end", listed, where)
    stem, count = Counter(part.stem.casefold() for part in parts).most_common(1)[0]
    if count > 1:
        raise ConfigError(f"{where} has two parts named {stem!r}. Give each its own save_file.")
    return parts
