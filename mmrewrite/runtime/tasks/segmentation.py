"""image-segmentation: a class for each pixel of the image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from mmrewrite.runtime.tasks.classification import label_of
from mmrewrite.runtime.tasks.vision import ImageTask

_MOST_LINES = 8


class Segments(TypedDict):
    labels: list[str]
    map: list[list[int]]  # for each pixel, an index into `labels`


def segments(labels: Sequence[str], classes: np.ndarray) -> Segments:
    """Return the result for an H x W array of class indices."""
    label_of(labels, int(classes.max()))
    return {"labels": list(labels), "map": classes.tolist()}


class ImageSegmentation(ImageTask):
    def answer(self, image: np.ndarray) -> Segments:
        return segments(self.labels, self._postprocess(image, **self.network(image))["map"])

    def difference(self, expected: Segments, actual: Segments) -> float:
        """Return the share of the pixels whose class differs."""
        theirs, ours = np.asarray(expected["map"]), np.asarray(actual["map"])
        return float(np.mean(theirs != ours)) if theirs.shape == ours.shape else 1.0

    def describe(self, result: Segments) -> list[str]:
        areas = np.bincount(np.ravel(result["map"]))
        largest = np.argsort(-areas, kind="stable")[: min(np.count_nonzero(areas), _MOST_LINES)]
        return [f"{areas[n] / areas.sum():.1%} {result['labels'][n]}" for n in largest]
