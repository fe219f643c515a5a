"""Give each quantizer a range, from the values that pass it while the model runs in float."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from mmrewrite.capture.model_state import in_eval_mode
from mmrewrite.core.progress import report_progress
from mmrewrite.errors import ConfigError
from mmrewrite.quantization.conversion import is_foldable
from mmrewrite.quantization.dataflow import Dataflow, Step, Value, watch
from mmrewrite.quantization.errors import CalibrationError
from mmrewrite.quantization.observers import Method, Observer
from mmrewrite.quantization.quant_nn import (
    QuantConv,
    QuantLayer,
    QuantLinear,
    channel_axis,
    smoothing_of,
)
from mmrewrite.quantization.quantizer import TensorQuantizer, is_float_tensor
from mmrewrite.quantization.samples import Sample, checked_samples

_UNBOUNDED = (-math.inf, math.inf)


def calibrate(
    model: nn.Module,
    calibration_inputs: Iterable[Any],
    *,
    method: str = "mse",
    percentile: float = 99.99,
) -> None:
    """Set the range of every quantizer in `model`, in place. Nothing is measured or tuned.

    This is for a model built from quantized layers, and for one that has been fine-tuned. Biases
    are rounded to 32-bit steps.
    """
    chosen = Method(method, percentile)
    if not quantizers_in(model):
        raise ConfigError("The model has no quantizer to calibrate. Use quantize() to add them.")
    samples = checked_samples(calibration_inputs, model)
    first = next(samples)
    with in_eval_mode(model), in_float(model):
        observers = Observers(model, watch_layers(model, first))
        for sample in with_progress(itertools.chain([first], samples), calibration_inputs):
            observers.observe(sample)
    for quantizer in observers.of:
        observers.set_range(quantizer, chosen)
    for layer in model.modules():
        if isinstance(layer, QuantLayer) and layer.input_quantizer.calibrated:
            set_weight_range(layer)
            snap_bias(layer)


def watch_layers(model: nn.Module, sample: Sample) -> Dataflow:
    return watch(model, sample, lambda m: isinstance(m, QuantLayer) or is_foldable(m))


def quantizers_in(model: nn.Module) -> list[TensorQuantizer]:
    return [module for module in model.modules() if isinstance(module, TensorQuantizer)]


def with_progress(samples: Iterable[Sample], source: Any) -> Iterator[Sample]:
    total = None
    with contextlib.suppress(TypeError):
        total = len(source)
    for done, sample in enumerate(samples, 1):
        yield sample
        report_progress("Calibrating", done, total)


@contextlib.contextmanager
def in_float(model: nn.Module) -> Iterator[None]:
    enabled = [quantizer for quantizer in quantizers_in(model) if quantizer.enabled]
    try:
        for quantizer in enabled:
            quantizer.disable()
        yield
    finally:
        for quantizer in enabled:
            quantizer.enable()


@torch.no_grad()
def set_weight_range(layer: QuantLayer) -> None:
    """Cover the whole weight, with steps large enough for the bias to fit in 32 bits."""
    quantizer = layer.weight_quantizer
    weight = layer.weight / smoothing_of(layer)
    rows = weight.reshape(1, -1) if quantizer.axis < 0 else weight.movedim(quantizer.axis, 0)
    low, high = (reduce(rows.flatten(1), 1).float() for reduce in (torch.amin, torch.amax))
    if layer.bias is not None and quantizer.axis == 0 and layer.input_quantizer.axis < 0:
        steps = layer.bias.abs() / layer.input_quantizer.scale
        high = torch.maximum(high, steps * quantizer.limits[1] / 2**30)
    quantizer.set_range(*((low[0], high[0]) if quantizer.axis < 0 else (low, high)))


@torch.no_grad()
def snap_bias(layer: QuantLayer) -> None:
    """Round the bias to the steps of the integer sum, as some runtimes do, so that all agree."""
    inputs, weights = layer.input_quantizer, layer.weight_quantizer
    summed = inputs.active and weights.active and not getattr(layer, "dynamic", False)
    if summed and layer.bias is not None and inputs.axis < 0 and weights.axis <= 0:
        step = inputs.scale * weights.scale
        layer.bias.copy_((layer.bias / step).round() * step)


class Observers:
    """An observer for each activation quantizer. Quantizers of one tensor share theirs.

    They then get one scale, and a runtime quantizes the tensor once. A convolution's output counts
    as the tensor that ReLU and max pooling make of it, as rounding commutes with both.
    """

    def __init__(self, model: nn.Module, flow: Dataflow):
        self.model = model
        self.of: dict[TensorQuantizer, Observer] = {}
        self._shared: dict[Hashable, Observer] = {}
        self._watched: dict[TensorQuantizer, tuple[float, float]] = {}
        self._names = {module: name for name, module in model.named_modules()}
        layers = [module for module in model.modules() if isinstance(module, QuantLayer)]
        for layer in layers:
            steps, linear = flow.calls.get(layer, []), isinstance(layer, QuantLinear)
            own = linear and (layer.smoothed or layer.dynamic)
            values = () if own else tuple(step.inputs[0] for step in steps)
            self._add(layer.input_quantizer, values, channel_axis(layer))
        for conv in (layer for layer in layers if isinstance(layer, QuantConv)):
            ends = [end_of_chain(step.output) for step in flow.calls.get(conv, [])]
            bounds = {bound for _, bound in ends}
            only = bounds.pop() if len(bounds) == 1 else _UNBOUNDED
            values = tuple(value for value, _ in ends)
            self._add(conv.output_quantizer, values, channel_axis(conv), only)
        self._in_layers = {quantizer for layer in layers for quantizer in quantizers_in(layer)}
        for quantizer in quantizers_in(model):
            if quantizer not in self._in_layers:
                self._add(quantizer, (), None)

    def _add(
        self,
        quantizer: TensorQuantizer,
        values: tuple[Value, ...],
        axis: int | None,
        bounds: tuple[float, float] = _UNBOUNDED,
    ) -> None:
        if quantizer.axis >= 0:
            values, axis = (), quantizer.axis
        key = (values, axis) if values else quantizer
        if key not in self._shared:
            self._shared[key] = Observer(axis)
            self._watched[quantizer] = bounds
        self.of[quantizer] = self._shared[key]
        if bounds != _UNBOUNDED:
            self.of[quantizer].bounds = bounds

    def observe(self, sample: Sample) -> Any:
        """Run the model on `sample`, and return its result."""
        with ExitStack() as undo, torch.no_grad():
            for quantizer in self._watched:
                undo.enter_context(quantizer.register_forward_pre_hook(self._see))
            return sample.run(self.model)

    def _see(self, quantizer: TensorQuantizer, args: tuple[Any, ...]) -> None:
        if not args or not is_float_tensor(args[0]):
            return
        bounds, observer = self._watched[quantizer], self.of[quantizer]
        observer.add(args[0] if bounds == _UNBOUNDED else args[0].clamp(*bounds))
        if not observer.bounded and (quantizer in self._in_layers or args[0].isnan().any()):
            raise CalibrationError(
                f"it leads to NaN or infinity at {self._names[quantizer] or 'the quantizer'}. "
                "Check its preprocessing, or leave it out."
            )

    def set_range(self, quantizer: TensorQuantizer, method: Method) -> None:
        """Calibrate `quantizer`, unless nothing passed it or what did was a mask."""
        observer = self.of[quantizer]
        if observer.usable and quantizer.axis >= 0:
            quantizer.set_range(observer.channel_low, observer.channel_high)
        elif observer.usable:
            quantizer.set_range(*observer.range(method, quantizer.symmetric))


def end_of_chain(value: Value) -> tuple[Value, tuple[float, float]]:
    """Follow a value through ReLU and max pooling. Return where it ends, and its bounds there."""
    low, high = _UNBOUNDED
    while (step := value.only_user) and (bounds := _bounds_of(step)):
        value, low, high = step.output, max(low, bounds[0]), min(high, bounds[1])
    return value, (low, high)


def _bounds_of(step: Step) -> tuple[float, float] | None:
    if step.name == "hardtanh" and len(step.numbers) == 2:
        return step.numbers[0], step.numbers[1]
    if step.name in ("max_pool1d", "max_pool2d", "max_pool3d"):
        return _UNBOUNDED
    return {"relu": (0.0, math.inf), "relu6": (0.0, 6.0)}.get(step.name)
