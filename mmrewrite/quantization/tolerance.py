"""How far a correct low-precision file may be from the model that it was made from.

An integer kernel sums exactly and torch sums in float, so now and then a value rounds the other
way, and later layers amplify that. The size of the effect belongs to the model, so it is measured:
the model runs again with a little noise ahead of each rounding.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import nn

from mmrewrite.capture.model_state import ModelState, in_eval_mode
from mmrewrite.errors import ExportError
from mmrewrite.quantization.quant_nn import QuantLayer
from mmrewrite.quantization.quantizer import TensorQuantizer, is_float_tensor
from mmrewrite.quantization.requantizing import run_disturbed
from mmrewrite.quantization.samples import Sample, outputs_in
from mmrewrite.torch_compat.watching import Call, Intercept

_NOISE = 0.1  # of a step, which makes one value in twenty round the other way
_ROUNDS = re.compile("_?(fused_moving_avg_obs|fake_quantize|quantize_per|linear_dynamic)")
_TRIALS = 3
_MARGIN = 2  # for other inputs than the example
_LEAST = 5e-3
_HALF = torch.finfo(torch.float16)


def integer_tolerance(model: nn.Module, example: Sample) -> float | None:
    """Return the largest error to allow, as a share of an output's largest value."""
    weights = {m.weight_quantizer for m in model.modules() if isinstance(m, QuantLayer)}
    active = [m for m in model.modules() if isinstance(m, TensorQuantizer) and m.active]
    if not active:
        return None
    generator = torch.Generator().manual_seed(0)

    def shake(quantizer: TensorQuantizer, args: tuple[Any, ...]) -> Any:
        if not args or not is_float_tensor(args[0]):
            return None
        return args[0] + _noise(args[0], generator) * (_NOISE * quantizer.scale.min())

    hooks = (each.register_forward_pre_hook(shake) for each in active if each not in weights)
    return max(_LEAST, _MARGIN * _largest_change(model, example, hooks))


def prequantized_tolerance(model: nn.Module, example: Sample) -> float:
    """The same for a model that torch has quantized, whose rounding is in its operators."""
    generator = torch.Generator().manual_seed(0)

    def shake(call: Call) -> Any:
        if any(tensor.is_quantized for tensor in call.tensors):
            return run_disturbed(call, _NOISE / 128, generator)
        if _ROUNDS.match(call.name) and not isinstance(call.args[0], nn.Parameter):
            x = call.args[0]
            noise = _noise(x, generator) * x.abs().max() * (_NOISE / 128)
            call = call._replace(args=(x + noise, *call.args[1:]))
        return call.run()

    return max(_LEAST, _MARGIN * _largest_change(model, example, iter([Intercept(shake)])))


def half_tolerance(model: nn.Module, example: Sample) -> float:
    """The same for float16. Raises if a layer's values on the example don't fit in it."""
    generator = torch.Generator().manual_seed(0)
    layers = {
        module: name
        for name, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)
        and any(weight.dim() > 1 for weight in module.parameters(recurse=False))
    }

    def shake(layer: nn.Module, args: tuple[Any, ...], y: Any) -> Any:
        if not is_float_tensor(y) or not y.numel():
            return None
        largest = max(x.abs().max().item() for x in (*args, y) if is_float_tensor(x) and x.numel())
        if _HALF.max < largest < 1e30:
            raise ExportError(
                f"The model can't run in fp16: {layers[layer] or 'its only layer'} meets the value "
                f"{largest:.3g} on the example, and float16 ends at {_HALF.max:.0f}. Scale the "
                "input down, or use another precision."
            )
        return y * (1 + _noise(y, generator) * _HALF.eps)

    hooks = (layer.register_forward_hook(shake) for layer in layers)
    # The weights and the inputs round too, and some kernels also sum in float16.
    return max(2 * _LEAST, 2 * _MARGIN * _largest_change(model, example, hooks))


def _noise(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return (torch.rand(like.shape, generator=generator) * 2 - 1).to(like)


@torch.no_grad()
def _largest_change(
    model: nn.Module, example: Sample, hooks: Iterator[AbstractContextManager[Any]]
) -> float:
    """Return how far the outputs move once `hooks`, which registers each as it yields, is run."""

    def run() -> dict[str, torch.Tensor]:
        copy = example.mapped(torch.clone)
        found = outputs_in(model(*copy.args, **copy.kwargs)).items()
        return {path: y.float().clone() for path, y in found if is_float_tensor(y) and y.numel()}

    def from_one_state(count: int) -> Iterator[dict[str, torch.Tensor]]:
        state = ModelState(model, everything=True)
        for _ in range(count):
            try:
                yield run()
            finally:
                state.restore()

    with in_eval_mode(model), ExitStack() as undo:
        (expected,) = from_one_state(1)
        for hook in hooks:
            undo.enter_context(hook)
        trials = list(from_one_state(_TRIALS))
    changes = [
        _relative_change(expected[path], y)
        for trial in trials
        for path, y in trial.items()
        if path in expected and y.shape == expected[path].shape
    ]
    return max(changes, default=0.0)


def _relative_change(expected: torch.Tensor, actual: torch.Tensor) -> float:
    real = (expected.abs() < 1e30) & actual.isfinite()
    scale = expected.where(real, 0).abs().max().item()
    return (actual - expected).where(real, 0).abs().max().item() / scale if scale else 0.0
