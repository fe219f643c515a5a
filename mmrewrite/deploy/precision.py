"""What `precision` and `calib_config` do to a model before it is captured or checked."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from mmrewrite.backends.base import get_backend
from mmrewrite.config.calibration import MMDEPLOY_KEYS, WEIGHT_BITS, CalibConfig
from mmrewrite.core.sections import Section, add_note, add_section
from mmrewrite.errors import ConfigError
from mmrewrite.quantization import quantize
from mmrewrite.quantization.calibration import quantizers_in
from mmrewrite.quantization.prequantized import is_prequantized
from mmrewrite.quantization.recipe import replay_recipe, save_recipe
from mmrewrite.quantization.samples import Sample
from mmrewrite.quantization.tolerance import (
    half_tolerance,
    integer_tolerance,
    prequantized_tolerance,
)
from mmrewrite.quantization.weights.pipeline import MEGABYTE, NothingToQuantize, quantize_weights
from mmrewrite.quantization.weights.recipe import replay_rounding, save_rounding
from mmrewrite.runtime.manifest import RECIPE, Manifest, Part

if TYPE_CHECKING:
    from mmrewrite.capture.inputs import Inputs
    from mmrewrite.config import DeployConfig
    from mmrewrite.deploy.records import BuiltFunction, Request


def apply_precision(request: Request, folder: Path | None = None) -> tuple[nn.Module, float | None]:
    """Return the model to capture and to check against, and the error that the check may allow.

    The error is a share of an output's scale, or None for plain float. The request's model isn't
    changed. What a later check needs to quantize the model again is written into `folder`.
    """
    model, config, sample = request.model, request.config, _as_sample(request.example)
    precision, quantizers = config.build.precision, quantizers_in(model)
    if precision in WEIGHT_BITS:
        return _with_rounded_weights(request, folder), None
    if config.calib and precision != "int8":
        _note(f"calib_config is not acted on, as the precision is {precision} and not int8.")
    if not quantizers and is_prequantized(model):
        return model, _tolerance_as_given(model, sample, config)
    if not any(quantizer.calibrated for quantizer in quantizers):
        if precision == "int8":
            model = _quantized(model, sample, config)
        elif quantizers:
            _note("The model's quantizers were never calibrated, so it is exported in float.")
    elif precision == "fp16":
        raise ConfigError("The model is quantized to INT8, so it can't have precision fp16 too.")
    elif config.calib and precision == "int8":
        _note("calib_config is not acted on, as the model is quantized already.")
    if precision == "fp16":
        return model, half_tolerance(model, sample)
    tolerance = integer_tolerance(model, sample) if quantizers or precision == "int8" else None
    if tolerance is not None:
        _require_integer_backend(config.backend)
        _describe(model)
        if folder:
            save_recipe(model, folder / RECIPE)
    return model, tolerance


def reference_for(
    model: nn.Module,
    example: Inputs,
    config: DeployConfig,
    folder: Path,
    manifest: Manifest,
    part: Part,
) -> tuple[nn.Module, str]:
    """Return the model that an earlier deployment should match, and advice for when it doesn't.

    For a quantized deployment that is a quantized copy of `model`, unless that is one already.
    """
    if manifest.precision in WEIGHT_BITS:
        if RECIPE not in manifest.files:
            raise ConfigError(
                f"{folder} has no record of how the weights of {part.name} were rounded, which is "
                "kept only for a whole model. Export again to check it."
            )
        return replay_rounding(model, folder / RECIPE), (
            "The reference is this model, with its weights rounded as in the export."
        )
    if manifest.precision != "int8" or part.tolerance is None:
        return model, ""
    if any(quantizer.calibrated for quantizer in quantizers_in(model)) or is_prequantized(model):
        return model, ""
    if RECIPE in manifest.files:
        return replay_recipe(model, folder / RECIPE, _as_sample(example)), (
            "The reference is this model, quantized with the export's scales. If the quantized "
            "model was fine-tuned before its export, check with that one."
        )
    if part.is_cut:
        raise ConfigError(
            f"The part {part.name} was cut from an INT8 model, and this module is not quantized. "
            "Give that piece of the quantized model, or export again to check it."
        )
    if (config.calib or {}).get("data") is None:
        raise ConfigError(
            f"{folder} holds an INT8 deployment without a record of how the float model was "
            "quantized. Give the quantized model, or the export's config with its "
            "calib_config.data, or export again."
        )
    return _quantized(model, _as_sample(example), config), (
        "The reference is this model, calibrated again from calib_config. Other data, options or "
        "another release of mmrewrite can give other scales: export again to rule that out."
    )


def note_excess_size(built: BuiltFunction) -> None:
    """Say if the files are above `max_megabytes`: the search could only guess the graph's size."""
    request = built.function.request
    if not request.rounded_weights or request.is_piece:  # parts may share their files
        return
    limit = CalibConfig.read(request.config.calib or {}, "calib_config").max_megabytes
    size = sum((built.folder / name).stat().st_size for name in built.artifact.files) / MEGABYTE
    if limit is not None and size > limit:
        add_note(
            f"The files take {size:.4g} MB, which is above max_megabytes={limit:g}, as the graph "
            f"and its constants are larger than usual. Lower max_megabytes by {size - limit:.2g}."
        )


def _tolerance_as_given(model: nn.Module, example: Sample, config: DeployConfig) -> float | None:
    """A model that torch has quantized is held to its own rounding, unless int8 is asked for."""
    if config.build.precision == "fp16":
        raise ConfigError("The model is quantized already, so it can't have precision fp16 too.")
    if config.build.precision != "int8":
        _note(
            "The model is quantized already. The file has its integer weights and rounds as it "
            "does. Precision int8 lets the runtime use more integer kernels, which round otherwise."
        )
        return None
    if config.calib:
        _note("calib_config is not acted on, as the model is quantized already.")
    return prequantized_tolerance(model, example)


def _as_sample(example: Inputs) -> Sample:
    return Sample(tuple(example.args), dict(example.kwargs), "the example")


def _quantized(model: nn.Module, example: Sample, config: DeployConfig) -> nn.Module:
    from mmrewrite.deploy.calibration_data import read_samples

    given = config.calib or {}
    calib = CalibConfig.read(given, "calib_config")
    legacy = " and ".join(key for key in MMDEPLOY_KEYS if given.get(key) is not None)
    if calib.data is None:
        raise ConfigError(
            "Precision int8 needs calibration data. Set calib_config.data to a folder of images, "
            "a text file, a .npy or .npz file, or an iterable of args tuples."
            + (f" No HDF5 file is written or read, so {legacy} can't stand in." if legacy else "")
        )
    if legacy:
        _note(f"calib_config's {legacy}: not acted on, as no HDF5 file is needed.")
    backend = get_backend(config.backend)
    options = {**backend.int8_options, **_options_for(quantize, calib, "int8")}
    if backend.symmetric_int8:
        options = {"symmetric": True, "weight_bits": 8, **options}
    samples = read_samples(calib.data, calib.preprocess, calib.max_samples, model, example, config)
    return quantize(model, samples, **options)


def _with_rounded_weights(request: Request, folder: Path | None) -> nn.Module:
    from mmrewrite.deploy.calibration_data import data_for_weights

    model, config, example = request.model, request.config, _as_sample(request.example)
    precision, calib = config.build.precision, CalibConfig.read(config.calib or {}, "calib_config")
    if any(quantizer.calibrated for quantizer in quantizers_in(model)) or is_prequantized(model):
        raise ConfigError(
            f"The model is quantized already, so it can't have precision {precision} too. Give the "
            "float model, or leave the precision out."
        )
    data = functools.partial(data_for_weights, calib, model, example, config, request.check_inputs)
    options = _options_for(quantize_weights, calib, precision)
    try:
        result = quantize_weights(model, example, data, WEIGHT_BITS[precision], **options)
    except NothingToQuantize:
        if not request.is_piece:
            raise
        _note(f"{config.build.stem} has no linear layer or embedding, and stays in float.")
        return model
    report = vars(result)["quantization_report"]
    add_section(report.section())
    add_note((f"{config.build.stem}: " if request.is_piece else "") + " ".join(report.summary()))
    if folder:
        save_rounding(model, result, folder / RECIPE)
    return result


def _options_for(
    quantizer: Callable[..., nn.Module], calib: CalibConfig, precision: str
) -> dict[str, Any]:
    """Return the options that `quantizer` takes, and say which others were given."""
    options, known = calib.options(), inspect.signature(quantizer).parameters
    for name in sorted(options.keys() - known.keys()):
        add_note(f"calib_config.{name} is not acted on at the precision {precision}.")
    return {name: value for name, value in options.items() if name in known}


def _require_integer_backend(name: str) -> None:
    if "int8" not in get_backend(name).precisions:
        raise ConfigError(
            f"The model is quantized, and the {name} backend has no INT8 kernels for it. "
            "Export the float model, or choose a backend that has the precision int8."
        )


def _describe(model: nn.Module) -> None:
    for module in model.modules():
        if report := vars(module).get("quantization_report"):
            add_section(report.section())


def _note(text: str) -> None:
    add_section(Section("Precision", [text]))
