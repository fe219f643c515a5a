"""The uncut model, as the source of the values that each part is held to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from mmrewrite.capture.binding import bind_check_inputs
from mmrewrite.capture.inputs import Inputs, replace_tensors
from mmrewrite.capture.model_state import ModelState
from mmrewrite.capture.signature import describe_inputs, describe_outputs
from mmrewrite.capture.sizes.resizing import resized
from mmrewrite.capture.structure import named_tensors
from mmrewrite.checking.values import other_values
from mmrewrite.comparison import compare_roughly, identical
from mmrewrite.config import DeployConfig
from mmrewrite.core.activation import plan_for
from mmrewrite.core.registry import all_rules, result_preserving_rules
from mmrewrite.deploy.partition.axes import trials
from mmrewrite.deploy.partition.config import PartConfig
from mmrewrite.deploy.partition.route import Route, Sample, take_sample
from mmrewrite.deploy.partition.survey import Survey, UnknownPlace
from mmrewrite.deploy.ranges import apply_ranges, inputs_named
from mmrewrite.errors import ConfigError, MismatchError
from mmrewrite.rewriters.context import RewriterContext, current_activation, leaving_out
from mmrewrite.runtime.signature import Sizes


class Original:
    """It runs without rules, bar those meant to change results and those that hold a mark."""

    def __init__(self, model: nn.Module, example: Inputs, config: DeployConfig):
        self.model, self.example, self.config = model, example, config
        self.state = ModelState(model)
        self.marking: set[tuple[str, str]] = set()
        plan_for(config.raw, config.backend)
        self.survey = self._survey()

    @contextlib.contextmanager
    def running(self, all_rules_on: bool = False) -> Iterator[nn.Module]:
        try:
            with self._context(self.model, all_rules_on) as context:
                yield context.model or self.model
        finally:
            self.state.restore()

    @contextlib.contextmanager
    def with_marks(self, model: nn.Module) -> Iterator[nn.Module]:
        """Make sure that the rules that hold marks are on, even for the check's reference."""
        activation = current_activation()
        bound = activation.plan.bindings.values() if activation else ()
        if self.marking <= {binding.rule.definition for some in bound for binding in some}:
            yield model
        else:
            with self._context(model) as context:
                yield context.model or model

    def _context(self, model: nn.Module, all_rules_on: bool = False) -> RewriterContext:
        off = result_preserving_rules() - self.marking
        context = RewriterContext(self.config.raw, self.config.backend, model=model)
        return leaving_out(context, () if all_rules_on else off)

    def _survey(self, all_rules_on: bool = False) -> Survey:
        with self.running(all_rules_on) as model, torch.random.fork_rng(devices=[]):
            return Survey(model, self.example)

    def routes(self, parts: Sequence[PartConfig]) -> list[Route]:
        try:
            return [self._route(part) for part in parts]
        except UnknownPlace:
            if not self._switch_on_marking_rules(parts):
                raise
        return [self._route(part) for part in parts]

    def _route(self, part: PartConfig) -> Route:
        starts = [self.survey.find(place, f"{part.where}.start") for place in part.start]
        ends = [self.survey.find(place, f"{part.where}.end") for place in part.end]
        for start, end in ((min, min), (max, max)):
            first, last = (
                pick(some, key=lambda p: p.time) for pick, some in ((start, starts), (end, ends))
            )
            if last.time <= first.time:
                raise ConfigError(
                    f"{part.where} ends at {last.place}, and the model is not past its start, "
                    f"{first.place}, by then. Swap them, or choose a later end."
                )
        return Route.between(starts, ends, self.survey.calls)

    def _switch_on_marking_rules(self, parts: Sequence[PartConfig]) -> bool:
        """A mark may be in a rule. That rule must then be on, and is checked here, on the whole."""
        known = {call.site for call in self.survey.calls}
        marked = [
            c for c in self._survey(all_rules_on=True).calls if c.mark and c.site not in known
        ]
        holders = {
            rule.definition: rule
            for rule in all_rules()
            for call in marked
            for module, name in call.callers
            if module == rule.module and f"{name}.".startswith(f"{rule.definition[1]}.")
        }
        self.marking, plain = set(holders), self.survey
        if not holders:
            return False
        self.survey = self._survey()
        if plain.error is None and difference(self.survey.result, plain.result):
            names = sorted(rule.name for rule in holders.values())
            raise MismatchError(
                f"The rules that hold the marks, {', '.join(names)}, change the model's results."
                + "".join(f"\n  at {rule.location}" for rule in holders.values())
                + "\nCorrect them, or declare them with changes_results=True.",
                names,
                "rules",
            )
        return True

    def declare_axes(self, dynamic_axes: Any) -> None:
        ir, model, example = self.config.ir, self.model, self.example
        signature, self.tensors = describe_inputs(model, example, names=ir.input_names)
        outputs = [
            *ir.output_names,
            *(s.name for s in describe_outputs(signature, self.survey.result).outputs),
        ]
        given = ir.dynamic_axes if dynamic_axes is None else dynamic_axes
        signature, _ = describe_inputs(model, example, given, ir.input_names, outputs)
        names = [spec.name for spec in signature.inputs] + ["input"] * (len(self.tensors) == 1)
        self.ranges = {name: item for name, item in self.config.ranges.items() if name in names}
        self.value_ranges = [key for key in ir.value_ranges if inputs_named(key, names)]
        self.signature, _ = apply_ranges(signature, self.tensors, self.ranges)

    def samples(self, route: Route, check_inputs: Any) -> list[tuple[Sizes, Sample]]:
        """Run along `route` on the example, on `check_inputs`, and on other values and sizes."""
        signature, generator = self.signature, torch.Generator().manual_seed(0)
        sizes: Sizes = signature.sizes_of(self.tensors)
        found = [(sizes, self._sample(route, self.tensors))]
        for tensors in bind_check_inputs(signature, check_inputs).values():
            found.append((signature.sizes_of(tensors), self._sample(route, tensors)))

        def attempts(choices: list[Sizes]) -> Iterator[tuple[Sizes, Sample]]:
            for choice in choices:
                tensors = resized(signature, self.tensors, choice)
                pairs = zip(tensors, self.tensors, strict=True)
                for each in ([other_values(*pair, "near", generator) for pair in pairs], tensors):
                    with contextlib.suppress(Exception):  # the model may reject it
                        yield choice, self._sample(route, each)

        for choices in trials(signature.axes, sizes) if sizes else [[sizes]]:
            found += filter(None, [next(attempts(choices), None)])
        return [pair for pair in found if _outline(pair[1]) == _outline(found[0][1])]

    def _sample(self, route: Route, tensors: Sequence[torch.Tensor]) -> Sample:
        with self.running() as model:
            return take_sample(model, route, replace_tensors(self.example, tensors))


def _outline(sample: Sample) -> list[Any]:
    """Which tensors there are at the starts. An input that gives others is not for this part."""
    tensors = (dict(named_tensors(values)) for values in sample.at_starts.values())
    return [{name: (item.dtype, item.dim()) for name, item in some.items()} for some in tensors]


def difference(actual: Any, expected: Any, shapes_only: bool = False) -> str | None:
    """Say how two results of the same code differ, beyond the order of a sum."""
    ours, theirs = (dict(named_tensors(result, "output")) for result in (actual, expected))
    if list(ours) != list(theirs):
        return f"it returns {len(ours)} tensors for the model's {len(theirs)}"
    for name, tensor in theirs.items():
        if ours[name].shape != tensor.shape:
            return f"{name} is {list(ours[name].shape)} for the model's {list(tensor.shape)}"
        if not shapes_only and not _agree(tensor, ours[name].to(tensor.dtype)):
            return f"{name} has other values than the model's"
    return None


def _agree(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    if not expected.is_floating_point():
        return identical(expected, actual)
    return not compare_roughly(expected.double(), actual.double(), 1e-5, floor=0).problem
