"""Turn the recorded calls of a part into a request to export each of its variants."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmrewrite.backends.base import get_backend
from mmrewrite.capture.binding import as_tensor as as_input
from mmrewrite.capture.inputs import Inputs
from mmrewrite.capture.locations import at
from mmrewrite.capture.signature import describe_inputs
from mmrewrite.capture.structure import tensors_in
from mmrewrite.checking.reference import generator_states
from mmrewrite.config import DeployConfig
from mmrewrite.config.calibration import QUANTIZED
from mmrewrite.deploy.pipeline.axes import Tensors, find_axes, varying
from mmrewrite.deploy.pipeline.effects import Unstorable, further_attributes
from mmrewrite.deploy.pipeline.function import (
    Expected,
    PartFunction,
    as_size,
    as_tensor,
    convert,
)
from mmrewrite.deploy.pipeline.parts import Site
from mmrewrite.deploy.pipeline.replay import (
    FURTHER_IN,
    attempt,
    effects_of,
    expected_of,
    leaving_no_mark,
    require_same_results,
)
from mmrewrite.deploy.pipeline.sampling import Calls, Group, Sample, copy_of, named_arguments
from mmrewrite.deploy.pipeline.side_effects import Writes, writes_of
from mmrewrite.deploy.ranges import inputs_named
from mmrewrite.deploy.records import Request
from mmrewrite.errors import ExportError
from mmrewrite.runtime.binding import flat_inputs
from mmrewrite.runtime.variants import Variant, named_values

_CHECKED = 8  # of a variant's recorded calls; a larger sample is for calibration


@dataclass(frozen=True, eq=False)
class RecordedVariant:
    """A request, and what the report says of it. `described` is what its arguments hold."""

    site: Site
    request: Request
    expected: Expected
    calls: int
    described: Mapping[str, str]
    reasons: Mapping[str, str]  # why each axis is dynamic
    inputs: Sequence[str]
    is_random: bool
    writes: Writes

    @property
    def name(self) -> str:
        return self.request.config.build.stem


def variants_of(
    site: Site, calls: Calls, config: DeployConfig, declared: Any, stems: set[str]
) -> list[RecordedVariant]:
    """`declared` is the part's entry in `dynamic_axes`. `stems` gains the names of its files."""
    try:
        splits = [(group, *each) for group in calls.groups.values() for each in _split(site, group)]
        calls.refuse_too_many(len(splits))
        return [
            _variant(site, *split, _named(config, site.path, stems), declared) for split in splits
        ]
    except Unstorable as error:
        raise ExportError(
            f"No file can stand for the part {site.path}: {error}.{at(site.line)}\n{FURTHER_IN}"
        ) from None


def _named(config: DeployConfig, path: str, stems: set[str]) -> DeployConfig:
    """Give the files a name that is free even where case doesn't count."""
    base = re.sub(r"[^\w.-]", "_", path)[:100].lstrip(".")
    names = (f"{base}-{number}" if number > 1 else base for number in range(1, len(stems) + 2))
    stem = next(name for name in names if name.lower() not in stems)
    stems.add(stem.lower())
    return replace(config, ir=replace(config.ir, stem=stem), build=replace(config.build, stem=stem))


def _split(site: Site, group: Group) -> Iterator[tuple[Sample, list[str], list[str]]]:
    """Yield each variant's sample, and the Python numbers that become its inputs, by path.

    Those are the numbers that took many values, or that the call itself changes. Of the latter,
    the counts are yielded apart, as they become sizes.
    """
    calls = group.sample.calls
    _require_plain_arguments(site, calls[0].inputs)
    numbers = [p for p in calls[0].numbers if len({call.numbers[p] for call in calls}) > 1]
    changed = effects_of(PartFunction(site), site, calls[0].inputs).changed
    updated = [path for path in calls[0].numbers if path in changed]
    if group.by_numbers is None or updated:
        whole = [path for path in updated if type(calls[0].numbers[path]) is int]
        counts = [path for path in whole if all(call.numbers[path] >= 0 for call in calls)]
        yield group.sample, [p for p in dict.fromkeys(numbers + updated) if p not in counts], counts
    else:
        yield from ((sample, [], []) for sample in group.by_numbers.values())


def _require_plain_arguments(site: Site, inputs: Inputs) -> None:
    """A later call could differ in these, and look the same."""
    arguments = named_arguments(getattr(site.owner, site.attribute), inputs)
    for path, value in named_values(arguments).items():
        is_named = isinstance(value, type) or inspect.isbuiltin(value)
        is_named |= inspect.isfunction(value) and "<" not in value.__qualname__
        if callable(value) and not is_named:
            raise Unstorable(f"its argument {path} is a {type(value).__name__}, which is code")
        seen = set(map(id, tensors_in(value))) if further_attributes(value) else ()
        for key, item in further_attributes(value).items():
            if any(id(tensor) not in seen for tensor in tensors_in(item)):
                raise Unstorable(f"its argument {path} has a tensor in {key}, which is no field")


def _variant(
    site: Site,
    group: Group,
    sample: Sample,
    scalars: list[str],
    counts: list[str],
    config: DeployConfig,
    axes: Any,
) -> RecordedVariant:
    model = PartFunction(site, numbers := [*scalars, *counts])
    recorded = [convert(model.forward, call.inputs, scalars, as_tensor) for call in sample.calls]
    recorded = [convert(model.forward, call, counts, as_size) for call in recorded]
    example, *others = _best_first(model, recorded)
    generators = generator_states()
    expected = expected_of(model, site, [example, *others])
    is_random = generator_states() != generators
    with leaving_no_mark(model):
        writes = writes_of(model, lambda: model.observe(copy_of(example)))
    if not is_random:
        require_same_results(model, site, sample.calls, recorded)
    model.expected = lambda: expected
    names = [spec.name for spec in describe_inputs(model, example)[0].inputs]
    known = [*names, *named_arguments(model.forward, example)]
    declared, _ = describe_inputs(model, example, _those_of(axes, known))
    flat = _flat(model, [example, *others])
    bounded = get_backend(config.backend).bounded_axes
    found = find_axes(declared, flat, lambda tensors: attempt(model, example, tensors), bounded)
    # Nobody asked for the range of an axis that merely varied, so it may be less than all sizes.
    narrow = not declared.axes if config.ir.narrow is None else config.ir.narrow
    calib = {**(config.calib or {}), "data": recorded, "preprocess": None}
    config = replace(
        config,
        ir=replace(config.ir, value_ranges=_those_of(config.ir.value_ranges, known), narrow=narrow),
        ranges=_those_of(config.ranges, known),
        calib=calib if config.build.precision in QUANTIZED else None,
    )
    effects = expected.effects
    variant = Variant(site.path, effects.result, effects.changes, group.required, numbers)
    request = Request(
        model, example, config, found.by_input, others[:_CHECKED], is_piece=True, variant=variant
    )
    fixed = {p: repr(n) for p, n in sample.calls[0].numbers.items() if p not in numbers}
    described = {**group.described, **fixed}
    return RecordedVariant(
        site, request, expected, sample.count, described, found.reasons, known, is_random, writes
    )


def _those_of(by_input: Any, names: Sequence[str]) -> Any:
    """Keep the entries for this variant's inputs. The others may be for another's."""
    if not isinstance(by_input, Mapping):
        return by_input
    return {key: value for key, value in by_input.items() if inputs_named(key, names)}


def _flat(model: PartFunction, calls: Sequence[Inputs]) -> list[Tensors]:
    """Return the tensors of each call, in the order of the first."""
    signature, _ = describe_inputs(model, calls[0])
    given = (flat_inputs(signature, call.args, call.kwargs) for call in calls)
    return [list(map(as_input, tensors, signature.inputs)) for tensors in given]


def _best_first(model: PartFunction, calls: Sequence[Inputs]) -> list[Inputs]:
    """The best example is small, with no dynamic size that is 1 or equals another by chance."""
    flat = _flat(model, calls)
    dynamic = list(varying(flat))

    def flaws(index: int) -> tuple[int, ...]:
        sizes = [seen[index] for seen in dynamic]
        elements = sum(tensor.numel() for tensor in flat[index])
        return sum(size < 2 for size in sizes), len(sizes) - len(set(sizes)), elements

    best = min(range(len(calls)), key=flaws)
    return [calls[best], *calls[:best], *calls[best + 1 :]]
