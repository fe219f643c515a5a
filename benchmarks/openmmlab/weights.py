"""Random weights under which a model's results depend on its input, and are not tied."""

import torch
import torch.nn.functional as F
from torch import nn

LINEAR = (nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
BATCH_NORM = nn.modules.batchnorm._BatchNorm


def images(count, channels, size, seed):
    """Normalised images with shapes at three scales, each with a tint of its own."""
    generator = torch.Generator().manual_seed(seed)
    layers = (
        torch.randn(count, channels, -(-size[0] // n), -(-size[1] // n), generator=generator)
        for n in (1, 8, 32, 4096)
    )
    return sum(F.interpolate(layer, size, mode="bilinear") for layer in layers) * 0.6


@torch.no_grad()
def calibrate(model, run):
    """In one `run()`, give each linear layer an output of variance 1, and each norm its statistics.

    The library's own `init_weights` would download a backbone, and leaves many layers near zero.
    """
    seen = set()

    def rescale(layer, args, output):
        if layer in seen or not output.numel() or not output.std() > 0:
            return None
        seen.add(layer)
        deviation = output.std()
        for parameter in layer.parameters(recurse=False):
            parameter /= deviation
        return output / deviation

    def measure(norm, args):
        if norm not in seen and norm.running_mean is not None:
            seen.add(norm)
            channels = args[0].transpose(0, 1).flatten(1)
            variance = channels.var(1, correction=0)
            norm.running_mean.copy_(channels.mean(1))
            norm.running_var.copy_(variance + 0.1 * variance.mean())
            if norm.affine:
                norm.weight.uniform_(0.5, 1.0)
                norm.bias.normal_(0, 0.1)

    layers = list(model.modules())
    hooks = [each.register_forward_hook(rescale) for each in layers if isinstance(each, LINEAR)]
    hooks += [x.register_forward_pre_hook(measure) for x in layers if isinstance(x, BATCH_NORM)]
    run()
    for hook in hooks:
        hook.remove()
