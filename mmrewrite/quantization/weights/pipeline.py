"""`quantize_weights`: from a float model to a copy with 4-bit or 8-bit weights, within a budget."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mmrewrite.core.progress import report_progress
from mmrewrite.errors import ConfigError
from mmrewrite.quantization.accuracy import Evaluator, Metric
from mmrewrite.quantization.calibration import with_progress
from mmrewrite.quantization.channels import OutputStatistics
from mmrewrite.quantization.errors import AccuracyError
from mmrewrite.quantization.options import MAX_ERROR, is_under, matching, require_number
from mmrewrite.quantization.report import LayerResult, WeightsReport
from mmrewrite.quantization.samples import Reservoir, Sample, may_be_held_out, outputs_in
from mmrewrite.quantization.sensitivity import projection
from mmrewrite.quantization.weights.blocks import Blocks, round_matrix
from mmrewrite.quantization.weights.layers import (
    Layer,
    Survey,
    rounded_weight,
    rounding_activations,
    weights_in,
    with_weights,
)
from mmrewrite.quantization.weights.search import (
    Step,
    by_worth,
    estimate_errors,
    fewest_steps,
    within_bytes,
)
from mmrewrite.quantization.weights.tokens import TokenEvaluator, find_logits, fisher_projection

MAX_KL = 0.05
MAX_KL_AT_A_SIZE = 0.15  # the user has chosen size over accuracy, but not a broken model
_HELD_OUT, _HELD_OUT_TEXTS, _FOR_SENSITIVITY = 16, 4, 3  # the most samples that are kept
_MEGABYTE = 10**6


class NothingToQuantize(ConfigError):
    """The model has no layer that blocks would make smaller."""


@dataclass(frozen=True)
class Data:
    """Samples, which are read once. Unless they may calibrate, `source` says what they are."""

    samples: Iterable[Sample]
    source: str = ""


@torch.inference_mode(False)
def quantize_weights(
    model: nn.Module,
    example: Sample,
    read_data: Callable[[bool], Data],
    bits: int,
    *,
    max_error: float | None = None,
    max_megabytes: float | None = None,
    metric: Metric | None = None,
    keep_float: Sequence[str] = (),
) -> nn.Module:
    """Return a copy of `model` whose layers have `bits` bits, or 8 where the budget needs that.

    `read_data` is told whether the model gives token logits. With `max_megabytes`, all that room is
    spent. If the error is above `max_error` even so, `AccuracyError` names the layers in the way.
    The copy has a `quantization_report`.
    """
    for name, value in (("max_error", max_error), ("max_megabytes", max_megabytes)):
        require_number(name, value or 0, math.inf)
    reference = with_weights(model, {})
    weights, kept = weights_in(reference), _kept_weights(reference, keep_float)
    logits = None if metric else find_logits(reference, example)
    path = logits.path if logits else None
    if max_error is None:
        max_error = MAX_ERROR if path is None else MAX_KL_AT_A_SIZE if max_megabytes else MAX_KL

    survey, statistics = Survey(), OutputStatistics()
    survey.run(reference, example)
    _groups(survey, weights, kept)  # refuse a model without layers before the slow work
    data = read_data(path is not None)
    held_out = Reservoir(_HELD_OUT if path is None else _HELD_OUT_TEXTS)
    others, calibrates = Reservoir(1), bits < 8 and not data.source
    for index, sample in enumerate(with_progress(data.samples, data.samples)):
        if seen := held_out.offer(sample) if may_be_held_out(index) or not calibrates else sample:
            others.offer(seen)
            if calibrates:
                result = survey.run(reference, seen, with_hessians=True)
                statistics.add(result if path is None else ())
    measured = held_out.kept or others.kept
    groups = _groups(survey, weights, kept)
    rounded = _round(groups, weights, bits, survey)
    if path is None:
        evaluator = Evaluator(reference, measured, metric, statistics)
        evaluator.require_outputs()
    else:
        evaluator = TokenEvaluator(reference, measured, path)

    @functools.cache
    def errors() -> dict[Layer, float]:
        project = functools.partial(_project, evaluator, torch.Generator().manual_seed(0))
        probes = measured[:_FOR_SENSITIVITY]  # errors are too small on those that calibrated
        return estimate_errors(reference, rounded, probes, project)

    def step_of(group: Sequence[Layer]) -> Step:
        cost = sum(x.bytes_at(8, weights[x.name]) - x.bytes_at(4, weights[x.name]) for x in group)
        return Step(group, sum(errors()[layer] for layer in group), cost)

    least, power = _bytes(weights, rounded), 2 if path is None else 1
    room = math.inf if max_megabytes is None else _room(max_megabytes, least, len(rounded), bits)
    steps = within_bytes(by_worth(map(step_of, groups if bits < 8 else ())), room)
    trial = _Trial(reference, rounded, steps, evaluator)
    if max_megabytes is None:
        trial.measure(fewest_steps(steps, trial.measure, max_error, power, not metric))
    else:
        trial.measure(len(steps))

    is_met = evaluator.last.error <= max_error
    layers = {
        layer.name: LayerResult(
            f"int{blocks.bits}", errors()[layer] ** (1 / power) if bits < 8 or not is_met else 0.0
        )
        for layer, blocks in trial.blocks.items()
    }
    report = WeightsReport(
        evaluator.last.error,
        max_error,
        _measured_on(data, len(held_out.kept), others.offered if calibrates else 0),
        _bytes(weights, trial.blocks) / _MEGABYTE,
        layers | _left_in_float(survey, weights, layers, kept),
        evaluator.scores if isinstance(evaluator, TokenEvaluator) else None,
        evaluator.last.where,
    )
    if not is_met:
        is_short = bits < 8 and len(steps) < len(groups)
        raise _out_of_reach(report, max_megabytes if is_short else None, calibrates)
    vars(trial.model)["quantization_report"] = report
    return trial.model


class _Trial:
    """The model after some of `steps`. One copy of the weights is kept in float, and changed."""

    def __init__(
        self,
        reference: nn.Module,
        rounded: Mapping[Layer, Blocks],
        steps: Sequence[Step],
        evaluator: Evaluator,
    ):
        self.reference, self.rounded, self.steps = reference, rounded, steps
        self.evaluator, self.model, self._count = evaluator, reference, -1
        self.blocks: dict[Layer, Blocks] = {}
        self._weights: dict[str, Tensor] = {}

    def measure(self, count: int) -> float:
        if count != self._count:
            report_progress("Measuring against the float model")
            wide = {layer for step in self.steps[:count] for layer in step.layers}
            self.model, self._count, weights = self.reference, count, weights_in(self.reference)
            for layer, blocks in self.rounded.items():
                bits, weight = 8 if layer in wide else blocks.bits, weights[layer.name]
                if layer not in self.blocks or self.blocks[layer].bits != bits:
                    blocks = round_matrix(layer.matrix(weight), 8) if layer in wide else blocks
                    self.blocks[layer] = blocks
                    self._weights[layer.name] = rounded_weight(weight, layer, blocks)
            self.model = with_weights(self.reference, self._weights)
            with rounding_activations(self.model):
                self.evaluator.measure(self.model)
        return self.evaluator.last.error


def _kept_weights(model: nn.Module, patterns: Sequence[str]) -> set[int]:
    """Return the ids of the weights that `keep_float` names, by their own name or a module's."""
    named = list(model.named_parameters(remove_duplicate=False)) + list(model.named_buffers())
    names = [name for name, _ in itertools.chain(model.named_modules(), named) if name]
    found = matching(names, patterns)
    return {id(weight) for name, weight in named if any(is_under(name, each) for each in found)}


def _groups(
    survey: Survey, weights: Mapping[str, Tensor], kept: Collection[int]
) -> list[list[Layer]]:
    """Return the layers to round. Those that read one input get the same bits, to be merged."""

    def is_wanted(layer: Layer) -> bool:
        weight = weights[layer.name]
        is_smaller = layer.bytes_at(8, weight) < weight.nbytes
        return id(weight) not in kept and is_smaller and math.isfinite(weight.detach().sum())

    groups = [group for each in survey.siblings() if (group := list(filter(is_wanted, each)))]
    if not groups:
        raise NothingToQuantize(
            "The model has no weights to store in blocks: no linear layer or embedding in float32 "
            "with more than 5 inputs, outside keep_float. Call float() on a model in half "
            "precision, or use the precision int8, which also covers convolutions."
        )
    return groups


def _round(
    groups: Sequence[Sequence[Layer]], weights: Mapping[str, Tensor], bits: int, survey: Survey
) -> dict[Layer, Blocks]:
    rounded = {}
    for done, group in enumerate(groups, 1):
        hessian = survey.take_hessian(survey.inputs[group[0]])
        for layer in group:
            rounded[layer] = round_matrix(layer.matrix(weights[layer.name]), bits, hessian)
        report_progress("Rounding weights", done, len(groups))
    return rounded


def _project(evaluator: Evaluator, generator: torch.Generator, result: object) -> Tensor:
    if isinstance(evaluator, TokenEvaluator):
        return fisher_projection(outputs_in(result)[evaluator.path], generator)
    return projection(result, evaluator.bands, generator)


def _bytes(weights: Mapping[str, Tensor], rounded: Mapping[Layer, Blocks]) -> int:
    """The size of all the model's weights, rounded or not."""
    sizes = {name: weight.numel() * weight.element_size() for name, weight in weights.items()}
    sizes |= {x.name: x.bytes_at(blocks.bits, weights[x.name]) for x, blocks in rounded.items()}
    return sum(sizes.values())


def _room(max_megabytes: float, least: int, layers: int, bits: int) -> float:
    """Return the bytes that may go to 8-bit layers, after an allowance for the graph."""
    least += layers * _GRAPH_BYTES
    if least > max_megabytes * _MEGABYTE:
        raise AccuracyError(
            f"The model can't fit max_megabytes={max_megabytes:g}: with every layer at {bits} "
            f"bits, it takes {least / _MEGABYTE:.4g} MB. Raise max_megabytes"
            + (", or use the precision int4." if bits == 8 else ".")
        )
    return max_megabytes * _MEGABYTE - least


_GRAPH_BYTES = 4000


def _measured_on(data: Data, held_out: int, calibrated_on: int) -> str:
    if data.source:
        return f"{data.source}. Give calib_config.data to measure it on your own data"
    if not held_out:
        return "the only sample, which also calibrated it: give more to get a fair figure"
    others = f"{calibrated_on} others calibrated it" if calibrated_on else "8 bits need no others"
    return f"{held_out} samples set aside; {others}"


def _left_in_float(
    survey: Survey, weights: Mapping[str, Tensor], rounded: Collection[str], kept: Collection[int]
) -> dict[str, LayerResult]:
    seen, found = {layer.name for layer in survey.inputs}, {}
    for name, weight in weights.items():
        if name not in rounded and weight.dim() > 1 and weight.is_floating_point():
            why = "too narrow, or not finite" if name in seen else "no product or lookup read it"
            found[name] = LayerResult("float", note="in keep_float" if id(weight) in kept else why)
    return found


def _out_of_reach(report: WeightsReport, limit: float | None, has_data: bool) -> AccuracyError:
    layers = report.layers
    ranked = [name for name in layers if layers[name].mode == ("int4" if limit else "int8")]
    ranked.sort(key=lambda name: -layers[name].sensitivity)
    what = "the mean KL divergence from the float model" if report.scores else "the error"
    where = f" in {report.worst}" if report.worst else ""
    if limit:
        cause = f"within max_megabytes={limit:g}"
        advice = "Raise max_megabytes or max_error" + (
            "" if has_data else ", or give calib_config.data"
        )
    else:
        cause = "with 8 bits for every layer"
        advice = "Raise max_error, or name those layers in calib_config.keep_float"
    return AccuracyError(
        f"Quantized weights can't meet max_error={report.max_error:g}: {cause}, {what} is "
        f"{report.error:.3g}{where}. The layers that add most to it are {', '.join(ranked[:5])}. "
        f"{advice}.",
        ranked,
    )
