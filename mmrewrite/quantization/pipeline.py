"""`quantize`: from a float model and samples to an INT8 copy that meets an error budget."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from mmrewrite.errors import ConfigError
from mmrewrite.quantization.accuracy import Evaluator, Measurement, Metric, same_top_class
from mmrewrite.quantization.calibration import Observers, quantizers_in, with_progress
from mmrewrite.quantization.channels import OutputStatistics
from mmrewrite.quantization.conversion import unconverted
from mmrewrite.quantization.errors import AccuracyError
from mmrewrite.quantization.groups import FLOAT, STATIC, Group, make_groups
from mmrewrite.quantization.observers import Method
from mmrewrite.quantization.options import MAX_ERROR, is_under, matching, require_number
from mmrewrite.quantization.patches import DEFAULT_PATCHES, Patch
from mmrewrite.quantization.preparation import copy_of, prepare
from mmrewrite.quantization.quantizer import QuantDescriptor
from mmrewrite.quantization.recipe import Recipe, biases_of
from mmrewrite.quantization.report import LayerResult, QuantizationReport
from mmrewrite.quantization.samples import Reservoir, Sample, checked_samples, may_be_held_out
from mmrewrite.quantization.search import float_share, meet_budget
from mmrewrite.quantization.sensitivity import estimate_errors

_HELD_OUT, _FOR_BALANCING, _FOR_SENSITIVITY = 16, 12, 6  # the most samples that are kept


@torch.inference_mode(False)
def quantize(
    model: nn.Module,
    calibration_inputs: Iterable[Any],
    *,
    max_error: float = MAX_ERROR,
    max_float: float = 0.75,
    metric: Metric | None = None,
    method: str = "mse",
    percentile: float = 99.99,
    keep_float: Sequence[str] = (),
    symmetric: bool = False,
    weight_bits: int = 7,
    patches: Sequence[Patch] | None = None,
    layer_inputs_only: bool = False,
) -> nn.Module:
    """Return a calibrated INT8 copy of `model`, in eval mode, for `export` or for fine-tuning.

    `calibration_inputs` yields `args` tuples and is read once. Some are set aside, and on those
    the copy's error must be within `max_error`, with at most the share `max_float` of the
    multiplications left in float. If not, `AccuracyError` names the layers in the way. The copy's
    `quantization_report` says what was done. docs/quantizing.md describes every option.
    """
    require_number("max_error", max_error, math.inf)
    require_number("max_float", max_float, 1)
    chosen = Method(method, percentile)
    inputs = QuantDescriptor(symmetric=symmetric or layer_inputs_only, narrow=layer_inputs_only)
    grids = inputs, QuantDescriptor(weight_bits, 0, symmetric=True)
    reference = copy_of(model, share_weights=True)
    if any(quantizer.calibrated for quantizer in quantizers_in(reference)):
        raise ConfigError(
            "The model is quantized already. Give quantize() the float model, or refresh this "
            "one's ranges with calibrate()."
        )
    kept_names = matching([name for name, _ in reference.named_modules() if name], keep_float)
    samples = checked_samples(calibration_inputs, reference)
    head = list(itertools.islice(samples, _FOR_BALANCING))
    early = [sample for index, sample in enumerate(head) if not may_be_held_out(index)]
    prepared = prepare(reference, early, patches, *grids, layer_inputs_only)
    result, float_biases = prepared.model, biases_of(prepared.model)

    observers = Observers(result, prepared.flow)
    stream = with_progress(itertools.chain(head, samples), calibration_inputs)
    statistics = OutputStatistics()
    count, held_out, tuning = _observe(observers, statistics, stream)
    kept = {m for name, m in result.named_modules() if any(is_under(name, k) for k in kept_names)}
    groups = make_groups(result, observers, chosen, kept)

    evaluator = Evaluator(
        reference, held_out or tuning, metric, statistics if held_out else OutputStatistics()
    )
    evaluator.require_outputs()
    # Only samples that set no range show where ranges fall short, so they choose the float layers.
    for probes, share in ((tuning, 0.0), (evaluator.samples, max_float)):
        estimate_errors(result, groups, probes, evaluator.bands)
        error = meet_budget(groups, lambda: evaluator.measure(result), max_error, share, not metric)
        if error <= max_error:
            break
    if error != evaluator.last.error:  # the search ended on an earlier measurement
        error = evaluator.measure(result)
    layers = _results(result, groups, kept)
    if error > max_error or all(group.mode == FLOAT for group in groups):
        raise _out_of_reach(layers, evaluator.last, max_error, max_float)
    vars(result)["quantization_report"] = QuantizationReport(
        error,
        max_error,
        count - len(held_out),
        len(held_out),
        float_share(groups),
        layers,
        same_top_class(evaluator.expected, evaluator.results(result)),
        tuple(prepared.notes),
        evaluator.last.where,
    )
    if not patches or tuple(patches) == DEFAULT_PATCHES:  # a file can't hold the user's own
        corrections = {name: bias - float_biases[name] for name, bias in biases_of(result).items()}
        recipe = Recipe(prepared.folds, prepared.rescalings, corrections)
        vars(result)["quantization_recipe"] = recipe
    return result


def _observe(
    observers: Observers, statistics: OutputStatistics, samples: Iterable[Sample]
) -> tuple[int, list[Sample], list[Sample]]:
    """Return the number of samples, those set aside, and a few of those that were observed."""
    held_out, tuning = Reservoir(_HELD_OUT), Reservoir(_FOR_SENSITIVITY)
    for index, sample in enumerate(samples):
        if seen := held_out.offer(sample) if may_be_held_out(index) else sample:
            statistics.add(observers.observe(seen))
            tuning.offer(seen)
    return index + 1, held_out.kept, tuning.kept


def _results(
    model: nn.Module, groups: Sequence[Group], kept: set[nn.Module]
) -> dict[str, LayerResult]:
    found = {name: LayerResult(FLOAT, note=why) for name, why in unconverted(model).items()}
    for group in groups:
        for name, member in group.members.items():
            if len(group.modes) > 1:
                note = "too sensitive for the budget" if group.mode == FLOAT else ""
            else:
                note = "named in keep_float" if member in kept else "no finite input reached it"
            errors = (math.sqrt(group.errors[member, mode]) for mode in (STATIC, group.mode))
            found[name] = LayerResult(group.mode, next(errors), next(errors), note)
    return {name or "(model)": found[name] for name, _ in model.named_modules() if name in found}


def _out_of_reach(
    layers: dict[str, LayerResult], last: Measurement, max_error: float, max_float: float
) -> AccuracyError:
    ranked = sorted(layers, key=lambda name: -layers[name].sensitivity)
    ranked = [name for name in ranked if layers[name].sensitivity] or ranked
    worst = ", ".join(f"{name} ({layers[name].sensitivity:.2g})" for name in ranked[:5])
    where = f" in {last.where}," if last.where else ""
    outcome = (
        f"the error is still {last.error:.3g}{where} with up to {max_float:.0%} of the work left "
        "in float"
        if last.error > max_error
        else "every layer is in keep_float, or was not reached"
    )
    return AccuracyError(
        f"INT8 can't meet max_error={max_error:g}: {outcome}. The most sensitive layers, with the "
        f"error that each gives alone, are {worst}. Raise max_error or max_float, calibrate on "
        "more data, or more typical data, or export in float.",
        ranked,
    )
