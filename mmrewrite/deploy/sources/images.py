"""Open image files, and prepare them for a model that has no preprocessing of its own."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmrewrite.deploy.sources.base import Example, Size
from mmrewrite.errors import ConfigError, summarize

if TYPE_CHECKING:
    import torch

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm"),
)


def open_image(path: Path, size: Size | None = None, mode: str = "RGB") -> Any:
    """Return an 8-bit PIL image, upright as a viewer shows it."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
                image = image.convert("I").point(lambda value: value / 257)
            image = image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ConfigError(f"{path} can't be read as an image ({summarize(error)}).") from error
    return image.resize(size, Image.Resampling.BILINEAR) if size else image


def pixels_of(image: Any) -> torch.Tensor:
    """Return channels by height by width, as uint8."""
    import numpy as np
    import torch

    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()


def as_batch(images: Sequence[torch.Tensor]) -> Example:
    import torch

    if len({image.shape for image in images}) > 1:
        raise ConfigError(
            "The images differ in size. Set onnx_config.input_shape=[width, height] to resize them."
        )
    return Example((torch.stack(list(images)),))


def plain_images(module: torch.nn.Module, paths: Sequence[Path], size: Size | None) -> Example:
    """RGB from 0 to 1, or grey where the model's first convolution takes one channel."""
    channels = (layer.in_channels for layer in module.modules() if hasattr(layer, "in_channels"))
    mode = "L" if next(channels, 3) == 1 else "RGB"
    return as_batch([pixels_of(open_image(path, size, mode)) / 255 for path in paths])
