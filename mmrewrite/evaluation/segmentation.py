"""Score semantic segmentation on mask images, whose pixel values are classes."""

from __future__ import annotations

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from mmrewrite.config.documents import read_text
from mmrewrite.core.progress import report_progress
from mmrewrite.errors import ConfigError, summarize
from mmrewrite.evaluation import datasets
from mmrewrite.evaluation.files import Files, locate
from mmrewrite.evaluation.labels import match_labels
from mmrewrite.evaluation.samples import Dataset, DataSpec, Metric, Sample, Scores, library
from mmrewrite.runtime.tasks import Task

AGREEMENT = "pixels of the same class"

_IGNORED, _VOID = -1, 255
_MASK = {"mask": ("mask", "mask path", "mask file", "annotation", "segmentation", "label")}
_IMAGE_FOLDERS = ("images", "image", "imgs", "img_dir", "jpegimages")
_MASK_FOLDERS = ("masks", "mask", "annotations", "labels", "ann_dir", "segmentationclass")
_MASK_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".gif", ".pgm")  # JPEG would change the values
_MASK_ENDING = re.compile(r"[-_.](mask|label|seg|gt)$")
_EXPECTED = "a folder with images/ and masks/, or a CSV of image,mask"


def agreement(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> float:
    """Return the share of pixels that have the same class."""
    return float(np.mean(np.equal(expected["map"], actual["map"])))


def open_data(task: Task, data: DataSpec) -> Dataset:
    """Open a folder of images beside one of masks with the same names, or a table of the two."""
    if table := datasets.table_at(data, {**datasets.input_role(task), **_MASK}):
        if "mask" not in table.headings:
            return datasets.from_table(task, data, table, "mask")
        find = partial(locate, roots=datasets.roots_of(table, data))
        paths = (find(row.cells["mask"]) for row in table if not row.problem)
        classes, notes = _classes(task, data, paths, table.path.parent)
        return datasets.from_table(
            task,
            data,
            table,
            "mask",
            lambda cell, x: _truth(find(cell), classes, x),
            Overlap,
            notes,
        )
    image_folder, mask_folder = (_folder(data.path, x) for x in (_IMAGE_FOLDERS, _MASK_FOLDERS))
    if data.root:
        image_folder, mask_folder = data.root, mask_folder or data.path
    if not (image_folder and mask_folder):
        return datasets.unlabelled(task, data, _EXPECTED)
    images, masks = Files(image_folder, "image"), Files(mask_folder, "mask", _MASK_SUFFIXES)
    classes, notes = _classes(task, data, masks, data.path)
    pairs = _pairs(images, masks)

    def samples() -> Iterator[Sample]:
        for image, mask in pairs:
            if image and mask:
                yield Sample(image, [Path(image)], partial(_truth, Path(mask), classes))
            else:
                yield Sample(image or mask, problem=f"It has no {'mask' if image else 'image'}.")

    return Dataset(samples(), len(pairs), Overlap, [*images.notes, *masks.notes, *notes])


def _folder(parent: Path, names: Iterable[str]) -> Path | None:
    inside = {x.name.lower(): x for x in parent.iterdir() if x.is_dir()} if parent.is_dir() else {}
    return next((inside[name] for name in names if name in inside), None)


def _pairs(images: Files, masks: Files) -> list[tuple[str, str]]:
    """Pair the files by name. One that has no partner is paired with ""."""

    def stem(path: Path, files: Files) -> str:
        return str(path.relative_to(files.folder).with_suffix(""))

    by_stem = {stem(path, masks): str(path) for path in masks}
    by_stem = {_MASK_ENDING.sub("", key): path for key, path in by_stem.items()} | by_stem
    pairs = [(str(path), by_stem.get(stem(path, images), "")) for path in images]
    used = {mask for _, mask in pairs}
    return pairs + [("", mask) for mask in map(str, masks) if mask not in used]


def _classes(
    task: Task, data: DataSpec, masks: Iterable[Path], folder: Path
) -> tuple[dict[int, int], list[str]]:
    """Look through all masks, and return the model's class for each pixel value, with notes."""
    first_in: dict[int, Path] = {}
    for done, path in enumerate(masks):
        report_progress("Reading the masks", done)
        with contextlib.suppress(ConfigError):  # it is named and counted when its turn comes
            first_in = dict.fromkeys(np.unique(_read_mask(path)).tolist(), path) | first_in
    listing = folder / "classes.txt"
    names = read_text(listing).strip().splitlines() if os.path.isfile(listing) else None
    count, shift = len(names or task.labels), int(data.reduce_zero_label)
    indices = {value: value - shift for value in first_in}
    notes = []
    if first_in.keys() - {0} == {_VOID} and count <= _VOID:
        if count != 2 or shift:
            raise ConfigError(
                f"The masks are black and white, and there are {count} classes. List the two that "
                f"they stand for in {listing}, black first."
            )
        indices[_VOID], notes = 1, ["The masks are black and white, so 255 is the second class."]
    elif count <= _VOID:
        indices[_VOID] = _IGNORED
    for value, index in sorted(indices.items()):
        if index >= count or value < 0:
            hint = " If 0 means no class, add --reduce-zero-label." * (value == count)
            raise ConfigError(
                f"{first_in[value]} has the value {value}, and the {count} classes run from "
                f"{shift} to {count - 1 + shift}.{hint} Or list their names in {listing}."
            )
    used = sorted(set(indices.values()) - {_IGNORED})
    if names:
        matched, said = match_labels([names[n].strip() for n in used], task.labels, listing)
        classes = {n: matched[names[n].strip()] for n in used}
        return {value: classes.get(n, _IGNORED) for value, n in indices.items()}, notes + said
    read = ", ".join(f"{index + shift} is {task.labels[index]!r}" for index in used[:3])
    return indices, notes or [f"The masks' values are read as the model's indices: {read}."]


def _read_mask(path: Path) -> np.ndarray:
    """Return the values of a grey or palette image. A palette's colours don't matter."""
    try:
        with Image.open(path) as file:
            values = np.asarray(ImageOps.exif_transpose(file))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ConfigError(f"{path} can't be read as a mask ({summarize(error)}).") from error
    if values.ndim == 3:
        colours = values[..., : 1 if values.shape[2] == 2 else 3]
        if (colours != colours[..., :1]).any():
            raise ConfigError(f"{path} holds colours. Save the classes' indices as grey values.")
        values = values[..., 0]
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise ConfigError(f"{path} holds fractions. Save the classes' indices as grey values.")
    return values.astype(np.int32)


def _truth(path: Path, classes: Mapping[int, int], image: Any) -> np.ndarray:
    mask = _read_mask(path)
    if mask.shape != image.shape[:2]:
        sizes = ["{1}x{0}".format(*each.shape) for each in (mask, image)]
        raise ConfigError(f"Its mask {path} is {sizes[0]}, and the image is {sizes[1]}.")
    table = np.full(max(classes) + 1, _IGNORED)
    table[list(classes)] = list(classes.values())
    return table[mask]


class Overlap(Metric):
    """Mean IoU, over the classes that either side has, and pixel accuracy."""

    def __init__(self) -> None:
        self._metrics = library("sklearn.metrics")
        self._confusions: Counter[tuple[int, int]] = Counter()

    def update(self, truth: np.ndarray, *results: Mapping[str, Any]) -> None:
        count, scored = len(results[0]["labels"]), truth != _IGNORED
        cells = np.bincount(truth[scored] * count + np.asarray(results[0]["map"])[scored])
        for cell in np.flatnonzero(cells).tolist():
            self._confusions[divmod(cell, count)] += int(cells[cell])

    def compute(self) -> Scores:
        if not self._confusions:
            return {}
        sides, counts = list(zip(*self._confusions, strict=True)), list(self._confusions.values())
        return {
            "mIoU": self._metrics.jaccard_score(*sides, average="macro", sample_weight=counts),
            "pixel accuracy": self._metrics.accuracy_score(*sides, sample_weight=counts),
        }
