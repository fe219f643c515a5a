"""Read images as people save them: rotated, grey, with a palette or alpha, CMYK, or in 16 bits."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from mmrewrite.errors import ConfigError, summarize
from mmrewrite.runtime.tasks.base import import_extra

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm"),
)
# The values that stand for white in images of 8, 12, 16 and 32 bits, and of floats from 0 to 1.
_WHITES = (1, 2**8 - 1, 2**12 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)
_DARKEST = 1 / 16  # a range is not the image's if its brightest pixel is below this share of it
_LIGHT_INK = 200
_PHOTOMETRIC, _SAMPLE_FORMAT = 262, 339  # TIFF tags


def read_image(source: object) -> np.ndarray:
    """Return a path, a Pillow image or a `uint8` array as `uint8` RGB, of height x width x 3.

    An array may also be grey, or have alpha. Anything else raises `ConfigError`.
    """
    if isinstance(source, (str, os.PathLike)):
        if not os.path.isfile(path := Path(os.path.expanduser(source))):
            raise ConfigError(f"There is no image file {str(path)!r:.300}. Check the path.")
        return np.array(open_image(path))
    if hasattr(source, "getexif"):
        return read_image(np.array(_plain(source, "RGB")))
    if not hasattr(source, "__array__"):
        raise ConfigError(
            f"An image is a path, a Pillow image or an array, not a {type(source).__name__}."
        )
    array = np.asarray(source)
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.size:
        raise ConfigError(
            "An image must be uint8 RGB, of height x width x 3, and this array is "
            f"{array.dtype} of shape {list(array.shape)}. Convert it; give several as a list."
        )
    if pixels.shape[2] in (2, 4):
        return read_image(import_extra("PIL.Image", "image").fromarray(pixels))
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, 2)


def open_image(path: Path, size: tuple[int, int] | None = None, mode: str = "RGB") -> Any:
    """Return an opaque 8-bit PIL image, upright, resized to `size` (width, height) if given.

    `mode` is Pillow's. A file that is no image raises `ConfigError`.
    """
    pillow = import_extra("PIL.Image", "image")
    try:
        with pillow.open(path) as file:
            image = _plain(file, mode)
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise ConfigError(
            f"{path} can't be read as an image ({summarize(error)}). Save it as PNG or JPEG, or "
            "give the model's input as a .npy file."
        ) from error
    if image.getbbox() is None:
        warnings.warn(f"{path} is all black when read in 8 bits.", stacklevel=1)
    return image.resize(size, pillow.Resampling.BILINEAR) if size else image


def _plain(file: Any, mode: str) -> Any:
    from PIL import ImageOps

    image = ImageOps.exif_transpose(file)
    if image.mode[0] in "IF":  # `convert` would clip these, and not scale them
        image = _in_8_bits(image, getattr(file, "tag_v2", {}))
    if image.mode in ("RGBA", "LA", "PA", "P") or "transparency" in image.info:
        image = _on_background(image)
    return image.convert(mode)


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
