"""Open image files, and prepare them for a model that has no preprocessing of its own."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmrewrite.deploy.sources.base import Example, Size
from mmrewrite.errors import ConfigError, summarize

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm"),
)
# The values that stand for white in images of 8, 12, 16 and 32 bits, and of floats from 0 to 1.
_WHITES = (1, 2**8 - 1, 2**12 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)
_DARKEST = 1 / 16  # a range is not the image's if its brightest pixel is below this share of it
_LIGHT_INK = 200
_PHOTOMETRIC, _SAMPLE_FORMAT = 262, 339  # TIFF tags


def open_image(path: Path, size: Size | None = None, mode: str = "RGB") -> Any:
    """Return an opaque 8-bit PIL image, upright, resized to `size` (width, height) if given.

    `mode` is Pillow's. A file that is no image raises `ConfigError`.
    """
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode[0] in "IF":  # `convert` would clip these, and not scale them
                image = _in_8_bits(image, getattr(file, "tag_v2", {}))
            if image.mode in ("RGBA", "LA", "PA", "P") or "transparency" in image.info:
                image = _on_background(image)
            image = image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ConfigError(
            f"{path} can't be read as an image ({summarize(error)}). Save it as PNG or JPEG, or "
            "give the model's input as a .npy file."
        ) from error
    if image.getbbox() is None:
        warnings.warn(f"{path} is all black when read in 8 bits.", stacklevel=1)
    return image.resize(size, Image.Resampling.BILINEAR) if size else image


def _in_8_bits(image: Any, tags: Any) -> Any:
    """Scale grey levels of 16 or 32 bits, with a warning where their range has to be guessed."""
    from PIL import Image

    values = np.asarray(image)
    if image.mode == "I" and tags and tags.get(_SAMPLE_FORMAT, (1,))[0] == 1:
        values = values.view(np.uint32)  # Pillow reads unsigned values as signed
    finite = values[np.isfinite(values)]
    black, brightest = float(finite.min(initial=0)), float(finite.max(initial=0))
    white: float = next((white for white in _WHITES if brightest <= white), np.inf)
    is_usual = black == 0 and (brightest == 0 or brightest > white * _DARKEST)
    if brightest > black and not (is_usual and white == (1 if image.mode == "F" else 2**16 - 1)):
        scale = f"from 0 to {white}" if is_usual else "stretched from black to white"
        warnings.warn(  # without the file's name, so that a folder of them gives one warning
            f"An image of more than 8 bits doesn't state its range, and is read as {scale}. "
            "For exact values, give the model's input as a .npy file.",
            stacklevel=1,
        )
    levels = (values.astype(np.float64) - black) / ((white if is_usual else brightest) - black)
    levels = np.nan_to_num(levels).clip(0, 1)
    levels = 1 - levels if tags.get(_PHOTOMETRIC) == 0 else levels  # "white is zero"
    return Image.fromarray((levels * 255).round().astype(np.uint8))


def _on_background(image: Any) -> Any:
    """Show a transparent image on white, or on black if all that is drawn on it is light."""
    from PIL import Image

    image = image.convert("RGBA")
    ink = np.asarray(image.convert("L"))[np.asarray(image.getchannel("A")) > 0]
    colour = "black" if ink.size and ink.min() > _LIGHT_INK else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image)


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
