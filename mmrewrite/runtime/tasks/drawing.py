"""Draw the result of an image task on its image: boxes, masks, keypoints, a map or top classes."""

from __future__ import annotations

import colorsys
import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from mmrewrite.errors import ConfigError
from mmrewrite.runtime.tasks.base import import_extra

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFont import FreeTypeFont, ImageFont

Colour = tuple[int, int, int]

_THUMBNAIL, _ENLARGED = 100, 400  # pixels along the longer side
_LONGEST_LABEL = 32
_TOP_CLASSES = 5
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # steps of this much keep any run of hues far apart


def draw_result(image: np.ndarray, result: object, labels: Sequence[str] = ()) -> Image:
    """Return a picture of `result` on `image`, which is `uint8` RGB of height x width x 3.

    The picture has the image's size, unless that is too small to write on. With the task's
    `labels`, a class has the same colour in every picture. A result that is not in the format of
    classification, detection or segmentation raises `ConfigError`.
    """
    canvas = _Canvas(image)
    if isinstance(result, Mapping) and {"labels", "map"} <= result.keys():
        _draw_map(canvas, np.asarray(result["map"]), result["labels"])
    elif _is_list_with(result, "box"):
        _draw_objects(canvas, result, labels)
    elif _is_list_with(result, "label"):
        canvas.legend([(_caption(each), None) for each in result[:_TOP_CLASSES]])
    else:
        raise ConfigError(
            "This result can't be drawn, as it holds no classes, boxes or map. Print it instead."
        )
    return canvas.picture


def _is_list_with(result: object, key: str) -> TypeGuard[list[Mapping[str, Any]]]:
    return isinstance(result, list) and all(
        isinstance(each, Mapping) and {key, "label", "score"} <= each.keys() for each in result
    )


def _draw_map(canvas: _Canvas, indices: np.ndarray, labels: Sequence[str]) -> None:
    present, places, areas = np.unique(indices, return_inverse=True, return_counts=True)
    colours = [_colour(index) for index in present.tolist()]
    canvas.tint(np.array(colours, np.uint8)[places.reshape(indices.shape)], np.ones_like(indices))
    canvas.legend(
        [
            (f"{_short(labels[present[n]])} {areas[n] / indices.size:.1%}", colours[n])
            for n in np.argsort(-areas, kind="stable")
        ]
    )


def _draw_objects(
    canvas: _Canvas, objects: Sequence[Mapping[str, Any]], labels: Sequence[str]
) -> None:
    names = list(dict.fromkeys([*labels, *(each["label"] for each in objects)]))
    # The best object comes last, and so lies on top.
    coloured = [(each, _colour(names.index(each["label"]))) for each in reversed(objects)]
    for each, colour in coloured:
        if "mask" in each:
            canvas.tint(np.array(colour, np.uint8), np.asarray(each["mask"]) > 0.5)
    for each, colour in coloured:
        canvas.box(each["box"], colour)
        for x, y, *_ in each.get("keypoints", ()):
            canvas.dot(x, y, colour)
    for each, colour in coloured:
        canvas.tag(each["box"], _caption(each), colour)


def _caption(scored: Mapping[str, Any]) -> str:
    return f"{_short(scored['label'])} {scored['score']:.2f}"


def _short(label: str) -> str:
    text = " ".join("".join(c if c.isprintable() else " " for c in label).split())
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 3] + "..."


def _colour(index: int) -> Colour:
    """Return a light colour, on which black text can be read."""
    hue = (0.58 + index * _GOLDEN_RATIO) % 1
    red, green, blue = colorsys.hls_to_rgb(hue, (0.6, 0.72, 0.52)[index % 3], 0.95)
    return round(255 * red), round(255 * green), round(255 * blue)


@functools.lru_cache
def _font(size: int) -> FreeTypeFont | ImageFont:
    """Prefer a font of the system's, as Pillow's own has no letters beyond ASCII."""
    from PIL.ImageFont import load_default, truetype

    for name in ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf"):
        with contextlib.suppress(OSError):
            return truetype(name, size)
    return load_default(size)


class _Canvas:
    """A picture that takes coordinates in the image's pixels, and sizes its marks to suit it."""

    def __init__(self, image: np.ndarray):
        self.pillow = import_extra("PIL.Image", "image")
        from PIL import ImageDraw

        height, width = shape = image.shape[:2]
        self.zoom = math.ceil(_ENLARGED / max(shape)) if max(shape) < _THUMBNAIL else 1
        self.size = width * self.zoom, height * self.zoom
        self.picture: Image = self._zoomed(image)
        self.pen = ImageDraw.Draw(self.picture, "RGBA")
        self.letter = max(11, round(sum(self.size) / 75))
        self.line, self.gap = max(2, self.letter // 7), self.letter // 4
        self.row = self.letter + 2 * self.gap
        self.font = _font(self.letter)

    def _zoomed(self, pixels: np.ndarray) -> Image:
        return self.pillow.fromarray(pixels).resize(self.size, self.pillow.Resampling.NEAREST)

    def tint(self, colours: np.ndarray, where: np.ndarray) -> None:
        """Blend in one colour, or one for each pixel, where a map of the image is true."""
        layer = self._zoomed(np.ascontiguousarray(np.broadcast_to(colours, (*where.shape, 3))))
        self.picture.paste(layer, mask=self._zoomed(where.astype(np.uint8) * 140))

    def box(self, box: Sequence[float], colour: Colour) -> None:
        self.pen.rectangle(self._corners(box), outline=colour, width=self.line)

    def dot(self, x: float, y: float, colour: Colour) -> None:
        if math.isfinite(x + y):
            x, y, radius = x * self.zoom, y * self.zoom, 1.5 * self.line + 1
            self.pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour, "black")

    def tag(self, box: Sequence[float], text: str, colour: Colour) -> None:
        """Write on a box's upper edge, or inside it where the picture ends."""
        left, top, _, _ = self._corners(box)
        width = self.font.getlength(text) + 2 * self.gap
        left = max(0, min(left, self.size[0] - width))
        top = top - self.row if top >= self.row else top
        self.pen.rectangle((left, top, left + width, top + self.row), colour)
        self._write(left + self.gap, top, text, "black")

    def legend(self, rows: Sequence[tuple[str, Colour | None]]) -> None:
        """List texts, each with its colour if it has one, in the upper left corner."""
        room = max(2, self.size[1] * 2 // 3 // self.row)
        if len(rows) > room:
            rows = [*rows[: room - 1], (f"and {len(rows) - room + 1} more", None)]
        indent = self.gap + (self.row if any(colour for _, colour in rows) else self.gap)
        width = indent + max(self.font.getlength(text) for text, _ in rows) + 2 * self.gap
        self.pen.rectangle((0, 0, width, len(rows) * self.row), (0, 0, 0, 185))
        for number, (text, colour) in enumerate(rows):
            top = number * self.row
            if colour:
                far = self.row - self.gap
                self.pen.rectangle((self.gap, top + self.gap, far, top + far), colour)
            self._write(indent, top, text, "white")

    def _write(self, left: float, top: float, text: str, ink: str) -> None:
        self.pen.text((left, top + self.row / 2), text, ink, self.font, anchor="lm")

    def _corners(self, box: Sequence[float]) -> tuple[float, float, float, float]:
        """Return a box in the picture's pixels, in order, and moved inside so that it shows."""
        points = np.nan_to_num(np.reshape(box, (2, 2))) * self.zoom
        (x0, y0), (x1, y1) = np.sort(points.clip(0, np.subtract(self.size, 1)), axis=0).tolist()
        return x0, y0, x1, y1
