"""Open COCO JSON for a detector, with its categories as the model's classes."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mmrewrite.config.documents import open_text
from mmrewrite.errors import ConfigError, summarize
from mmrewrite.evaluation import datasets
from mmrewrite.evaluation.average_precision import AveragePrecision, Record, ground_truth
from mmrewrite.evaluation.files import locate
from mmrewrite.evaluation.labels import are_numbered, distinct, match_labels
from mmrewrite.evaluation.samples import Dataset, DataSpec, Sample
from mmrewrite.runtime.tasks import Task

AGREEMENT = "objects that both find"

_SAME_OBJECT = 0.5  # IoU
_COCO_KEYPOINTS = 17  # the only skeleton whose tolerances are known


def agreement(expected: Sequence[Record], actual: Sequence[Record]) -> float:
    """Return the share of all detections that have a partner of their class on the other side."""
    free = list(actual)
    for each in expected:
        overlaps = [_iou(each["box"], x["box"]) * (x["label"] == each["label"]) for x in free]
        if overlaps and max(overlaps) >= _SAME_OBJECT:
            del free[int(np.argmax(overlaps))]
    total = len(expected) + len(actual)
    return 2 * (len(actual) - len(free)) / total if total else 1.0


def _iou(*boxes: Sequence[float]) -> float:
    starts, ends = np.array(boxes)[:, :2], np.array(boxes)[:, 2:]
    shared = (ends.min(0) - starts.max(0)).clip(0).prod()
    union = (ends - starts).prod(1).sum() - shared
    return float(shared / union if union > 0 else np.ptp(boxes, axis=0).max() < 0.5)


def open_data(task: Task, data: DataSpec) -> Dataset:
    """Open a COCO annotation file, or the folder that holds one."""
    path = _annotation_file(data.path)
    if path is None:
        return datasets.unlabelled(task, data, "a COCO annotation file (.json)")
    try:
        with open_text(path) as file:
            return _from_coco(task, data, path, json.load(file))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ConfigError(
            f"{path} can't be read as COCO JSON ({summarize(error)}). It needs images with id and "
            "file_name, categories with id and name, and annotations with image_id, category_id "
            "and bbox."
        ) from error


def _annotation_file(path: Path) -> Path | None:
    if not os.path.isdir(path):
        return path if path.suffix.lower() == ".json" else None
    found = sorted(
        x for pattern in ("[!.]*.json", "annotations/[!.]*.json") for x in path.glob(pattern)
    )
    if len(found) > 1:
        raise ConfigError(f"{path} holds both {found[0]} and {found[1]}. Give --data the file.")
    return found[0] if found else None


def _from_coco(task: Task, data: DataSpec, path: Path, coco: Mapping[str, Any]) -> Dataset:
    images = sorted(coco["images"], key=lambda image: image["id"])  # pycocotools breaks ties so
    names = [str(image["file_name"]) for image in images]
    annotations, by_image = coco.get("annotations", []), defaultdict(list)
    for annotation in annotations:
        by_image[annotation["image_id"]].append(annotation)
    ids = {image["id"] for image in images}
    if len(ids) < len(images):
        raise ConfigError(f"Several images in {path} have the same id. Give each its own.")
    if orphans := by_image.keys() - ids:
        raise ConfigError(f"{path} annotates the image {min(orphans)!r}, and doesn't list it.")
    classes, notes = _classes(task, path, coco["categories"], annotations)
    kinds, said = _kinds(annotations)
    roots = [data.root] if data.root else _roots(path)

    def sample(image: Record, name: str) -> Sample:
        truth = partial(_truth, image, by_image[image["id"]], classes, kinds)
        return Sample(name, [locate(name, roots)], truth)

    samples = map(sample, images, names)
    if not annotations:
        return Dataset(samples, len(images), unlabelled=f"{path} has no annotations.")
    metric = partial(AveragePrecision, distinct(task.labels), kinds)
    # Average precision follows the curve to its end, so it needs the unlikely boxes too.
    return Dataset(samples, len(images), metric, notes + said, options={"threshold": 0.0})


def _roots(path: Path) -> list[Path]:
    """Return where the images may be: instances_val2017.json has them in ../val2017."""
    split = path.stem.rpartition("_")[2]
    folders = ("", split, f"images/{split}", "images", "data")
    return [top / folder for top in (path.parent, path.parent / "..") for folder in folders]


def _classes(
    task: Task, path: Path, categories: Sequence[Record], annotations: Sequence[Record]
) -> tuple[dict[object, int], list[str]]:
    """Return the model's class for the id of each category that is used, and notes on that."""
    names = {category["id"]: str(category["name"]) for category in categories}
    used = dict.fromkeys(annotation["category_id"] for annotation in annotations)
    if unlisted := used.keys() - names.keys():
        raise ConfigError(f"{path} uses the category {min(unlisted)!r}, and doesn't list it.")
    if not used:
        return {}, []
    # Ids count from 0 or from 1. Only where they reach the last class is it clear which it is.
    if are_numbered(task.labels) and max(names) == len(task.labels) - 1:
        note = "The model's classes have no names, and are taken to be the categories' ids."
        return {each: each for each in used}, [note]
    matched, notes = match_labels([names[each] for each in used], task.labels, path)
    return {each: matched[names[each]] for each in used}, notes


def _kinds(annotations: Sequence[Record]) -> tuple[list[str], list[str]]:
    """Return the kinds of IoU that all annotations have the data for, and notes on the others."""
    kinds, notes = ["bbox"], []
    for kind, key in (("segm", "segmentation"), ("keypoints", "keypoints")):
        lacking = sum(not each.get(key) for each in annotations)
        sizes = {len(each.get(key) or ()) for each in annotations}
        if lacking == len(annotations):
            continue
        if lacking:
            notes.append(f"{lacking} annotations have no {key}, so that is not scored.")
        elif kind == "keypoints" and sizes != {3 * _COCO_KEYPOINTS}:
            notes.append(f"The keypoints are not COCO's {_COCO_KEYPOINTS}, and are not scored.")
        else:
            kinds.append(kind)
    return kinds, notes


def _truth(
    image: Record,
    annotations: Sequence[Record],
    classes: Mapping[object, int],
    kinds: Sequence[str],
    pixels: np.ndarray,
) -> object:
    height, width = pixels.shape[:2]
    stated = image.get("width") or width, image.get("height") or height
    try:
        if tuple(map(int, stated)) != (width, height):
            raise ConfigError(
                f"It is {width}x{height}, and was annotated at {stated[0]}x{stated[1]}."
            )
        return ground_truth(annotations, classes, kinds, height, width)
    except (ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"One of its annotations is malformed ({summarize(error)}).") from error
