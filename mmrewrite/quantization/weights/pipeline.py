"""`quantize_weights`: from a float model to a copy with 4-bit or 8-bit weights, within a budget."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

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
from mmrewrite.quantization.weights.blocks import Blocks, Format, round_matrix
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
MEGABYTE = 10**6
_HELD_OUT, _HELD_OUT_TOKENS, _FOR_SENSITIVITY = 16, 1000, 3
# The longest blocks, by precision. Long ones are small and fast, but kernels round activations in
# the same blocks, which is most of the error at 8 bits.
_BLOCK_SIZES = {4: 128, 8: 32}
_GRAPH_BYTES = 4000  # for each layer: the nodes around it, and constants that are no weights


class NothingToQuantize(ConfigError):
    """The model has no layer that blocks would make smaller."""


@dataclass(frozen=True)
class Data:
    """Samples, which are read once. Unless they may calibrate, `source` says what they are."""

    samples: Iterable[Sample]
    source: str = ""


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
    # Under a function mode, torch's attention layers leave the fused kernels that hide products.
    with torch.inference_mode(False), BaseTorchFunctionMode():
        job = _Job(with_weights(model, {}), example, bits, keep_float, metric)
        if max_error is None:
            for_tokens = MAX_KL if max_megabytes is None else MAX_KL_AT_A_SIZE
            max_error = MAX_ERROR if job.logits is None else for_tokens
        if max_megabytes is not None:
            job.room_within(max_megabytes)  # refuse before the slow work
        job.calibrate(read_data(job.logits is not None))
        steps = job.steps()
        if max_megabytes is None:
            count = fewest_steps(steps, job.measure, max_error, job.power, trust=not metric)
            taken = steps[:count]
        else:
            taken = within_bytes(steps, job.room_within(max_megabytes))
        is_met = job.measure(taken) <= max_error
        report = job.report(max_error, with_sensitivity=bits < 8 or not is_met)
        if not is_met:
            limit = max_megabytes if len(taken) < len(steps) else None
            raise _out_of_reach(report, limit, job.has_calibrated)
        _require_own_weights(job.model, example)
    vars(job.model)["quantization_report"] = report
    return job.model


class _Job:
    """One model on its way. `model` is the latest that was measured, and `blocks` are its layers.

    `logits` is the path of the output that holds token logits, if the error is their KL divergence.
    """

    def __init__(
        self,
        reference: nn.Module,
        example: Sample,
        bits: int,
        keep_float: Sequence[str],
        metric: Metric | None,
    ):
        self.reference, self.model, self.bits, self.metric = reference, reference, bits, metric
        self.weights, self.kept = weights_in(reference), _kept_weights(reference, keep_float)
        self.survey, self.blocks = Survey(), dict[Layer, Blocks]()
        self.survey.run(reference, example)
        self.survey.add_idle_layers(reference)
        if not self.groups():
            raise NothingToQuantize(
                "The model has no weights to store in blocks: no linear layer or embedding in "
                "float32 with more than 5 inputs, outside keep_float. Call float() on a model in "
                "half precision, or use the precision int8, which also covers convolutions."
            )
        found = None if metric else find_logits(reference, example)
        self.logits: str | None = found.path if found else None
        self.power = 1 if found else 2  # KL grows with the square of a change, and a norm doesn't
        self._values: dict[str, Tensor] = {}  # of `blocks`: the only other copy in float

    def groups(self) -> list[list[Layer]]:
        """Return the layers to round. Those that read one input get the same bits, to be merged."""

        def is_wanted(layer: Layer) -> bool:
            weight = self.weights[layer.name]
            is_smaller = self._bytes_of(layer, 8) < weight.nbytes
            return id(weight) not in self.kept and is_smaller and math.isfinite(weight.sum())

        return [group for each in self.survey.siblings() if (group := [*filter(is_wanted, each)])]

    def room_within(self, max_megabytes: float) -> float:
        """Return the bytes that may go to 8-bit layers, after an allowance for the graph."""
        bits = {layer: self.bits for group in self.groups() for layer in group}
        least = self._bytes(bits) + len(bits) * _GRAPH_BYTES
        if least > max_megabytes * MEGABYTE:
            raise AccuracyError(
                f"The model can't fit max_megabytes={max_megabytes:g}: with every layer at "
                f"{self.bits} bits, it takes {least / MEGABYTE:.4g} MB. Raise max_megabytes"
                + (", or use the precision int4." if self.bits == 8 else ".")
            )
        return max_megabytes * MEGABYTE - least

    def calibrate(self, data: Data) -> None:
        """Set samples aside to measure on, and round every layer with the help of the others."""
        self.has_calibrated = self.bits < 8 and not data.source
        held_out, others, statistics = Reservoir(_HELD_OUT), Reservoir(1), OutputStatistics()
        for index, sample in enumerate(with_progress(data.samples, data.samples)):
            if self.logits is not None and not index:
                held_out.size = _enough_for_tokens(sample)
            is_offered = may_be_held_out(index) or not self.has_calibrated
            if (seen := held_out.offer(sample) if is_offered else sample) and self.has_calibrated:
                others.offer(seen)
                result = self.survey.run(self.reference, seen, with_hessians=True)
                statistics.add(result if self.logits is None else ())
        self.measured_on = _measured_on(data, len(held_out.kept), others.offered)
        self.narrow, groups = dict[Layer, Blocks](), self.groups()
        for done, group in enumerate(groups, 1):
            hessian = self.survey.take_hessian(self.survey.inputs[group[0]])
            self.narrow |= {x: self._round(x, self.bits, hessian) for x in group}
            report_progress("Rounding weights", done, len(groups))
        samples = held_out.kept or others.kept
        if self.logits is None:
            self.evaluator = Evaluator(self.reference, samples, self.metric, statistics)
            self.evaluator.require_outputs()
        else:
            self.evaluator = TokenEvaluator(self.reference, samples, self.logits)

    @functools.cached_property
    def errors(self) -> dict[Layer, float]:
        """Each layer's estimated error to the `power`, on samples that its rounding never saw."""
        generator, samples = torch.Generator().manual_seed(0), self.evaluator.samples

        def project(result: object) -> Tensor:
            if self.logits is None:
                return projection(result, self.evaluator.bands, generator)
            return fisher_projection(outputs_in(result)[self.logits], generator)

        some = samples[: max(len(samples) // 2, _FOR_SENSITIVITY)]
        return estimate_errors(self.reference, self.narrow, some, project)

    def steps(self) -> list[Step]:
        """Return the groups that could have 8 bits, the most useful first."""

        def step_of(group: Sequence[Layer]) -> Step:
            wide, narrow = (sum(self._bytes_of(x, n) for x in group) for n in (8, 4))
            return Step(group, sum(self.errors[layer] for layer in group), wide - narrow)

        return by_worth(map(step_of, self.groups())) if self.bits < 8 else []

    def measure(self, steps: Sequence[Step]) -> float:
        """Make the model that has taken `steps`, and return its error."""
        wide = {layer for step in steps for layer in step.layers}
        changed = [
            layer
            for layer in self.narrow
            if layer not in self.blocks
            or self.blocks[layer].bits != (8 if layer in wide else self.bits)
        ]
        if changed:
            report_progress("Measuring against the float model")
            self.model = self.reference  # which frees the values that are replaced
            for layer in changed:
                blocks = self._round(layer, 8) if layer in wide else self.narrow[layer]
                self.blocks[layer] = blocks
                self._values[layer.name] = rounded_weight(self.weights[layer.name], layer, blocks)
            self.model = with_weights(self.reference, self._values)
            with rounding_activations(self.model):
                self.evaluator.measure(self.model)
        return self.evaluator.last.error

    def report(self, max_error: float, with_sensitivity: bool) -> WeightsReport:
        layers = {
            layer.name: LayerResult(
                f"int{blocks.bits}",
                self.errors[layer] ** (1 / self.power) if with_sensitivity else 0,
            )
            for layer, blocks in self.blocks.items()
        }
        seen = {layer.name for layer in self.survey.inputs}
        for name, weight in self.weights.items():
            if name not in layers and weight.dim() > 1 and weight.is_floating_point():
                why = "too narrow, or not finite" if name in seen else "no linear layer or table"
                layers[name] = LayerResult(
                    "float", note="in keep_float" if id(weight) in self.kept else why
                )
        size = self._bytes({layer: blocks.bits for layer, blocks in self.blocks.items()})
        evaluator, last = self.evaluator, self.evaluator.last
        scores = evaluator.scores if isinstance(evaluator, TokenEvaluator) else None
        return WeightsReport(
            last.error, max_error, self.measured_on, size / MEGABYTE, layers, scores, last.where
        )

    def _format(self, layer: Layer, bits: int) -> Format:
        width = self.weights[layer.name].size(layer.axis)
        return Format(bits, _BLOCK_SIZES[self.bits]).fitting(width)

    def _round(self, layer: Layer, bits: int, hessian: Tensor | None = None) -> Blocks:
        matrix = layer.matrix(self.weights[layer.name])
        return round_matrix(matrix, self._format(layer, bits), hessian)

    def _bytes_of(self, layer: Layer, bits: int) -> int:
        weight = self.weights[layer.name]
        width = weight.size(layer.axis)
        return weight.numel() // width * self._format(layer, bits).row_bytes(width)

    def _bytes(self, bits: Mapping[Layer, int]) -> int:
        """The size of all the model's weights, if these layers have these bits."""
        sizes = {name: x.numel() * x.element_size() for name, x in self.weights.items()}
        sizes |= {x.name: self._bytes_of(x, count) for x, count in bits.items()}
        return sum(sizes.values())


def _kept_weights(model: nn.Module, patterns: Sequence[str]) -> set[int]:
    """Return the ids of the weights that `keep_float` names, by their own name or a module's.

    The names may leave out a wrapper's only child, which is the user's model in a task.
    """
    children, named = list(model.children()), dict[str, Tensor]()
    names: list[str] = []
    for root in [model, *(children if len(children) == 1 else ())]:
        named = (
            dict(root.named_parameters(remove_duplicate=False)) | dict(root.named_buffers()) | named
        )
        names += [name for name, _ in root.named_modules() if name]
    found = matching([*names, *named], patterns)
    return {id(x) for name, x in named.items() if any(is_under(name, each) for each in found)}


def _enough_for_tokens(sample: Sample) -> int:
    """Return how many samples like this one to set aside. Their logits take much memory."""
    ids = (x.numel() for x in sample.tensors().values() if not x.is_floating_point())
    return min(max(_HELD_OUT_TOKENS // max([1, *ids]), 4), _HELD_OUT)


def _require_own_weights(copy: nn.Module, example: Sample) -> None:
    """A copy of a function, or of a closure in a model, still runs the original's layers."""
    survey = Survey()
    survey.run(copy, example)
    if not survey.inputs:
        raise NothingToQuantize(
            "A copy of the model doesn't use its own weights, so they can't be quantized. Call "
            "the layers through `self`, and not through a closure or a global name."
        )


def _measured_on(data: Data, held_out: int, calibrated_on: int) -> str:
    if data.source:
        return f"{data.source}. Give calib_config.data to measure it on your own data"
    if not held_out:
        return "the only sample, which also calibrated it: give more to get a fair figure"
    others = f"{calibrated_on} others calibrated it" if calibrated_on else "8 bits need no others"
    return f"{held_out} samples set aside; {others}"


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
