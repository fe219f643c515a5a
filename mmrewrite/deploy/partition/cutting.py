"""Make each part, and hold it to the original's values at the cuts."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from mmrewrite.capture.inputs import Inputs
from mmrewrite.capture.signature import describe_inputs
from mmrewrite.capture.structure import tensors_in
from mmrewrite.core.progress import report_progress
from mmrewrite.core.sections import Section, add_section
from mmrewrite.deploy.partition.axes import axes_at_cut
from mmrewrite.deploy.partition.config import PartConfig, parse_partition
from mmrewrite.deploy.partition.dependence import Dependence
from mmrewrite.deploy.partition.original import Original, difference
from mmrewrite.deploy.partition.part import Part, Recipe, sizes_to_follow
from mmrewrite.deploy.partition.ports import Ports
from mmrewrite.deploy.partition.route import Route, Sample
from mmrewrite.deploy.ranges import apply_value_ranges, inputs_named
from mmrewrite.deploy.records import Request
from mmrewrite.errors import ConfigError, ExportError, summarize
from mmrewrite.graph.tracing.callers import location_of
from mmrewrite.runtime.axes import Axis
from mmrewrite.runtime.binding import check_shapes


def cut(request: Request) -> list[Request]:
    """Return a request for each part that the config names."""
    config, check_inputs = request.config, request.check_inputs
    parts = parse_partition(config.partition or {})
    if not parts:
        return [dataclasses.replace(request, config=dataclasses.replace(config, partition=None))]
    report_progress("Finding the cuts")
    original = Original(request.model, request.example, config)
    routes = original.routes(parts)
    original.declare_axes(request.dynamic_axes)
    pieces = [_piece(original, *pair, check_inputs) for pair in zip(parts, routes, strict=True)]
    used = {*original.ranges, *(name for piece in pieces for name in piece.config.ranges)}
    if unused := sorted(set(config.ranges) - used):
        raise ConfigError(f"The config gives shapes for {unused[0]!r}, which no part has as input.")
    bounded = {name for piece in pieces for name in piece.config.ir.value_ranges}
    if unused := sorted(set(config.ir.value_ranges) - bounded - set(original.value_ranges)):
        raise ConfigError(f"value_ranges names {unused[0]!r}, which no part has as input.")
    rows = [
        {
            "part": part.stem,
            "start": ", ".join(map(str, part.start)),
            "end": ", ".join(map(str, part.end)),
            "inputs of the model tried": 1 + len(piece.check_inputs),
        }
        for part, piece in zip(parts, pieces, strict=True)
    ]
    text = "Given the uncut model's values at its start, each part gave those at its end."
    add_section(Section("Cuts", [text], rows))
    return [dataclasses.replace(piece, tolerance=request.tolerance) for piece in pieces]


def _piece(original: Original, part: PartConfig, route: Route, check_inputs: Any) -> Request:
    sizes, samples = map(list, zip(*original.samples(route, check_inputs), strict=True))
    ports = Ports(route, samples[0])
    calls = [Inputs(ports.arguments(sample.at_starts)) for sample in samples]
    inputs, outputs = _names(original, part, ports, samples[0])
    runs = [describe_inputs(_takes_any, call)[1] for call in calls]
    axes = axes_at_cut(inputs, runs, original.signature.axes, sizes)
    asked = part.axes_for([*inputs, *outputs])
    is_untried = any(set(asked[name]) - set(axes.get(name, ())) for name in inputs if name in asked)
    model = _faithful_part(
        original, part, _recipes(original, route, ports, samples, is_untried), samples
    )
    axes = _merged(axes, asked)
    config = original.config
    bounds = {
        key: pair for key, pair in config.ir.value_ranges.items() if inputs_named(key, inputs)
    }
    config = dataclasses.replace(
        config,
        ir=dataclasses.replace(
            config.ir, input_names=inputs, output_names=outputs, stem=part.stem, value_ranges=bounds
        ),
        build=dataclasses.replace(config.build, stem=part.stem),
        ranges={
            n: item for n, item in config.ranges.items() if n in inputs and n not in original.ranges
        },
    )
    others = [
        call
        for call, run in zip(calls[1:], runs[1:], strict=True)
        if _fits(run, runs[0], inputs, axes, bounds)
    ]
    return Request(model, calls[0], config, axes, others, is_piece=True)


def _names(
    original: Original, part: PartConfig, ports: Ports, sample: Sample
) -> tuple[tuple[str, ...], ...]:
    """The part's own names win; at the model's two ends, those of the config come next."""
    inputs, outputs = ports.input_names(sample), ports.output_names(sample)
    if [place.name for place in part.start] == [""]:
        inputs = [spec.name for spec in original.signature.inputs]
    if [place.name for place in part.end] == [""]:
        outputs = list(original.config.ir.output_names)
    if len(part.input_names) > len(inputs):
        raise ConfigError(f"{part.where}.input_names has more names than its inputs, {inputs}.")
    used = {*part.input_names, *part.output_names}

    def completed(given: tuple[str, ...], usual: list[str]) -> tuple[str, ...]:
        for name in usual[len(given) :]:
            choices = (f"{name}_{number}" if number else name for number in range(len(used) + 2))
            given += (next(choice for choice in choices if choice not in used),)
            used.add(given[-1])
        return given

    return completed(part.input_names, inputs), completed(part.output_names, outputs)


def _merged(found: dict[str, dict[int, Axis]], asked: dict[str, dict[int, Any]]) -> dict[str, Any]:
    """What the config says of an input holds. A bare name keeps its axis's range."""
    merged: dict[str, Any] = dict(found)
    for name, axes in asked.items():
        own = found.get(name, {})
        merged[name] = {
            number: dataclasses.replace(own[number], name=axis)
            if isinstance(axis, str) and number in own
            else axis
            for number, axis in axes.items()
        }
    return merged


def _fits(run: Any, example: Any, names: Sequence[str], axes: dict[str, Any], bounds: Any) -> bool:
    """Say whether tensors at the cut are within the ranges, which the config may have narrowed."""
    try:
        signature, _ = describe_inputs(
            _takes_any, Inputs(example), {n: axes[n] for n in names if n in axes}, names
        )
        check_shapes(signature, run)
        apply_value_ranges(signature, run, bounds, 64)
    except (ConfigError, ExportError):
        return False
    return True


def _takes_any(*values: Any) -> None:
    pass


def _recipes(
    original: Original, route: Route, ports: Ports, samples: list[Sample], must_follow: bool
) -> Iterator[Recipe]:
    """Yield ways to the start, from that which leaves the exporter least to trace."""
    follows = sizes_to_follow(samples)
    ways = [(True, None), (True, follows), (False, follows)]
    for skipping, sizes in ways[must_follow:]:
        yield Recipe(route, ports, samples[0].before, skipping, sizes, original.with_marks)


def _faithful_part(
    original: Original, part: PartConfig, recipes: Iterator[Recipe], samples: list[Sample]
) -> Part:
    problems = []
    for recipe in recipes:
        model = Part(original.model, recipe)
        with original.running(), torch.no_grad():
            problem = next(filter(None, (_problem(model, sample) for sample in samples)), None)
        if problem is None:
            return model
        problems.append(problem)
    start, end = (", ".join(map(str, places)) for places in (part.start, part.end))
    raise ExportError(
        f"The part {part.stem!r}, from {start} to {end}, needs more than what is at its start: "
        f"{problems[-2]}. Start it earlier, or list in `start` the other places that it takes from."
    )


def _problem(part: Part, sample: Sample) -> str | None:
    ports, dependence = part.recipe.ports, Dependence()
    arguments = ports.arguments(sample.at_starts)
    given = f"given {', '.join(str(list(tensor.shape)) for tensor in tensors_in(arguments))}"
    try:
        result = part.run(arguments, dependence)
    except Exception as error:
        return f"{given}, it fails at {location_of(error)} ({summarize(error)})"
    for tensor in tensors_in(result):
        if origin := dependence.origin_of(tensor):
            return f"{origin.location} uses a value that comes from {origin.name}"
    found = difference(result, ports.result(sample.at_ends), sample.is_random)
    return found and f"{given}, {found}, so a size or a value from before the start must be in use"
