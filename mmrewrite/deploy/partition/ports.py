"""A part's arguments and result, and the names of their tensors in the file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mmrewrite.capture.signature import flatten_result
from mmrewrite.capture.structure import named_tensors, tensors_in
from mmrewrite.deploy.partition.route import Route, Sample, Values
from mmrewrite.deploy.partition.survey import Point


class Ports:
    """A part takes the arguments at each start, or the result there, with a tuple spread out.

    It returns the result at its end as it is. Anything else comes as a lone value or a flat tuple,
    which the part that starts there takes.
    """

    def __init__(self, route: Route, sample: Sample):
        self.route = route
        self._shapes = {
            point: (list(values), _spread_length(point, values))
            for point, values in sample.at_starts.items()
        }

    def arguments(self, at_starts: Mapping[Point, Values]) -> tuple[Any, ...]:
        return tuple(
            item for point in self.route.starts for item in _items(point, at_starts[point])
        )

    def at_starts(self, arguments: Sequence[Any]) -> dict[Point, Values]:
        """Undo `arguments`."""
        given, found = iter(arguments), {}
        for point in self.route.starts:
            names, length = self._shapes[point]
            if length is None:
                found[point] = {name: next(given) for name in names}
            else:
                found[point] = {"output": tuple(next(given) for _ in range(length))}
        return found

    def result(self, at_ends: Mapping[Point, Values]) -> Any:
        if self._returns_as_it_is():
            return at_ends[self.route.ends[0]]["output"]
        items = [item for point in self.route.ends for item in _items(point, at_ends[point])]
        return items[0] if len(items) == 1 else tuple(items)

    def input_names(self, sample: Sample) -> list[str]:
        points = self.route.starts
        return [name for point in points for name in _names(point, sample.at_starts[point], False)]

    def output_names(self, sample: Sample) -> list[str]:
        """Return none where the usual names for a model's outputs will do."""
        points = self.route.ends
        mark = points[0].call.mark
        if self._returns_as_it_is() and not (mark and mark.outputs):
            return []
        return [name for point in points for name in _names(point, sample.at_ends[point], True)]

    def _returns_as_it_is(self) -> bool:
        return [point.place.side for point in self.route.ends] == ["output"]


def _spread_length(point: Point, values: Values) -> int | None:
    is_tuple = point.place.side == "output" and isinstance(values["output"], tuple)
    return len(values["output"]) if is_tuple else None


def _items(point: Point, values: Values) -> list[Any]:
    return list(values.values() if _spread_length(point, values) is None else values["output"])


def _names(point: Point, values: Values, is_result: bool) -> list[str]:
    """A mark's names go to its tensors if there are as many, and else to what holds them."""
    items, stems, mark = _items(point, values), list(values), point.call.mark
    if point.place.side == "output":
        stem, spread = point.call.site.name, _spread_length(point, values) is not None
        stems = [f"{stem}.{index}" if spread else stem for index in range(len(items))]
    paths = [
        [".".join(path) for path, _ in flatten_result(item)[1]]
        if is_result
        else [path for path, _ in named_tensors(item)]
        for item in items
    ]
    given = (
        list((mark.inputs if point.place.side == "input" else mark.outputs) or ()) if mark else []
    )
    if len(given) == sum(map(len, paths)):
        return given
    holders = [index for index, item in enumerate(items) if tensors_in(item)]
    renamed = dict(zip(holders, given, strict=False))
    return [
        ".".join(filter(None, (renamed.get(index, stem) or "output", path)))
        for index, stem in enumerate(stems)
        for path in paths[index]
    ]
