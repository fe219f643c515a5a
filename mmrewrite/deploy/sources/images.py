"""Batch image files, also for a model that has no preprocessing of its own."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from mmrewrite.deploy.sources.base import Example, Size
from mmrewrite.errors import ConfigError
from mmrewrite.runtime.tasks.images import IMAGE_SUFFIXES as IMAGE_SUFFIXES
from mmrewrite.runtime.tasks.images import open_image as open_image


def batch_images(images: Sequence[torch.Tensor]) -> Example:
    """Stack image tensors into a model's one argument. Unequal sizes raise `ConfigError`."""
    if len({image.shape for image in images}) > 1:
        raise ConfigError(
            "The images differ in size. Set onnx_config.input_shape=[width, height] to resize them."
        )
    return Example((torch.stack(list(images)),))


def plain_images(module: torch.nn.Module, paths: Sequence[Path], size: Size | None) -> Example:
    """Batch images as RGB from 0 to 1, or as grey if the first convolution takes one channel."""
    channels = (layer.in_channels for layer in module.modules() if hasattr(layer, "in_channels"))
    mode = "L" if next(channels, 3) == 1 else "RGB"
    pixels = (np.atleast_3d(np.array(open_image(path, size, mode))) for path in paths)
    return batch_images([torch.from_numpy(x).permute(2, 0, 1).contiguous() / 255 for x in pixels])
