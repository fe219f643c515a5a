"""Turn the layers of a built model into quantized ones, in place, without changing its results."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn

from mmrewrite.quantization import quant_nn
from mmrewrite.quantization.dataflow import Dataflow, Step
from mmrewrite.quantization.quant_nn import QuantConv, QuantLayer
from mmrewrite.quantization.quantizer import QuantDescriptor

_QUANTIZED: Mapping[type, type[QuantLayer]] = {
    nn.Linear: quant_nn.QuantLinear,
    nn.Conv1d: quant_nn.QuantConv1d,
    nn.Conv2d: quant_nn.QuantConv2d,
    nn.Conv3d: quant_nn.QuantConv3d,
}
_LAYERS = (*_QUANTIZED, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.RNNBase)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# Libraries' classes go by name, so that none is imported. The last two apply `self.act` too.
_LIBRARY_NORMS = ("FrozenBatchNorm2d", "BatchNormAct2d", "FrozenBatchNormAct2d")


def convert_layer(
    module: nn.Module, inputs: QuantDescriptor | None = None, weights: QuantDescriptor | None = None
) -> None:
    """Give `module` its quantized class, if it has one. Its hooks and aliases stay."""
    if _is_from(module, ("transformers",), ("Conv1D",)):  # a Linear with the weight transposed
        linear = cast(nn.Linear, module)
        linear.weight = nn.Parameter(linear.weight.T.contiguous(), linear.weight.requires_grad)
        linear.out_features, linear.in_features = linear.weight.shape
        module.__class__ = nn.Linear
    if type(module) in _QUANTIZED and "forward" not in vars(module):
        module.__class__ = _QUANTIZED[type(module)]
        cast(QuantLayer, module).add_quantizers(inputs, weights)
        module.train(module.training)


def convolution_at(model: nn.Module, name: str) -> QuantConv:
    """Return the quantized convolution that a recipe or a hook names."""
    return cast(QuantConv, model.get_submodule(name))


def leave_fast_paths(model: nn.Module) -> None:
    """Torch's fused encoder reads the weights of its layers without calling them."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.register_forward_pre_hook(_no_fast_path)


def _no_fast_path(module: nn.Module, args: Any) -> None:
    """A layer that has a hook, any hook, runs its submodules."""


def unconverted(model: nn.Module) -> dict[str, str]:
    """Map the name of each heavy layer that has no quantized class to the reason."""
    return {
        name: f"{type(module).__name__} has no quantized counterpart"
        for name, module in model.named_modules()
        if isinstance(module, (*_LAYERS, nn.MultiheadAttention))
        and not isinstance(module, QuantLayer)
    }


def is_foldable(module: nn.Module) -> bool:
    known = type(module) in _NORMS or _is_from(
        module, ("timm", "torchvision", "transformers"), _LIBRARY_NORMS
    )
    return known and module.running_mean is not None


def _is_from(module: nn.Module, libraries: tuple[str, ...], names: tuple[str, ...]) -> bool:
    kind = type(module)
    return kind.__module__.partition(".")[0] in libraries and kind.__name__.endswith(names)


def fold_norms(model: nn.Module, flow: Dataflow) -> list[tuple[str, str]]:
    """Fold each BatchNorm that alone reads a convolution into it, and name each pair."""
    names = {module: name for name, module in model.named_modules()}
    folded = []
    for conv, steps in flow.calls.items():
        if not isinstance(conv, QuantConv) or not isinstance(conv.weight, nn.Parameter):
            continue
        norm, *others = {getattr(step.output.only_user, "module", None) for step in steps}
        if norm and not others and is_foldable(norm) and len(flow.calls[norm]) == len(steps):
            fold_norm(model, conv, norm)
            folded.append((names[conv], names[norm]))
    return folded


@torch.no_grad()
def fold_norm(model: nn.Module, conv: QuantConv, norm: Any) -> None:
    """norm(conv(x, W) + b) = conv(x, W * g) + (b - mean) * g + beta, g = gamma / sqrt(var + eps)"""
    gain = (norm.running_var + getattr(norm, "eps", 1e-5)).rsqrt()
    gain = gain if norm.weight is None else gain * norm.weight
    bias = ((0 if conv.bias is None else conv.bias) - norm.running_mean) * gain
    learns = conv.weight.requires_grad
    conv.bias = nn.Parameter(bias if norm.bias is None else bias + norm.bias, learns)
    conv.weight = nn.Parameter(conv.weight * gain.view(-1, *[1] * (conv.weight.dim() - 1)), learns)
    remove_norm(model, norm)


def remove_norm(model: nn.Module, norm: nn.Module) -> None:
    rest = getattr(norm, "act", None) or nn.Identity().train(norm.training)
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module is norm:
            model.set_submodule(name, rest)


@dataclass(frozen=True)
class RoundBlockInput:
    """A hook that rounds a block's input as the convolution at `path` is about to.

    In `conv(x) + x` both operands then come from integers, and a runtime can add integers.
    """

    path: str

    def __call__(self, block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        quantizer = convolution_at(block, self.path).input_quantizer
        return (quantizer(args[0]), *args[1:]) if args else None


def cover_shortcuts(model: nn.Module, flow: Dataflow) -> None:
    """Round the shortcut of each residual block whose other branch is made of convolutions."""
    names = {module: name for name, module in model.named_modules()}
    for conv, steps in list(flow.calls.items()):
        if not isinstance(conv, QuantConv) or len(steps) != 1 or conv.block_depth:
            continue
        source = steps[0].inputs[0]
        sums = [step for step in source.users if _adds_to_a_convolution(step)]
        first = next(step for step in source.users if isinstance(step.module, QuantConv))
        for block in reversed(sums[0].inside if sums and first.module is conv else ()):
            prefix = f"{names[block]}." if names[block] else ""
            if flow.entries[block] == [source] and names[conv].startswith(prefix):
                conv.switch(block_depth=names[conv].removeprefix(prefix).count(".") + 1)
                hook_block(model, names[conv])
                break


def hook_block(model: nn.Module, conv_name: str) -> None:
    parts, depth = conv_name.split("."), convolution_at(model, conv_name).block_depth
    block = model.get_submodule(".".join(parts[:-depth]))
    block.register_forward_pre_hook(RoundBlockInput(".".join(parts[-depth:])))


def _adds_to_a_convolution(step: Step) -> bool:
    producers = [value.producer.module for value in step.inputs if value.producer]
    return step.name in ("add", "iadd") and any(isinstance(p, QuantConv) for p in producers)
