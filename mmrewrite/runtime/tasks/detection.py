"""object-detection: boxes in the image's pixels, with masks and keypoints if the model has them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import NotRequired, TypedDict

import numpy as np

from mmrewrite.errors import ConfigError
from mmrewrite.runtime.tasks.classification import label_of
from mmrewrite.runtime.tasks.masks import Pasting
from mmrewrite.runtime.tasks.vision import ImageTask

_MOST_LINES = 12


class Detection(TypedDict):
    label: str
    score: float
    box: list[float]  # x0, y0, x1, y1
    mask: NotRequired[list[list[int]]]  # 0 or 1 for each pixel of the image
    keypoints: NotRequired[list[list[float]]]  # x, y, visibility


def detections(
    labels: Sequence[str], found: Mapping[str, np.ndarray], threshold: float, pasting: Pasting
) -> list[Detection]:
    """Return those that score above `threshold`, best first, from arrays with a row for each."""
    if isinstance(threshold, bool) or not isinstance(threshold, Real) or not 0 <= threshold <= 1:
        raise ConfigError(f"threshold must be a number from 0 to 1, not {threshold!r}.")
    result, scores = [], found["scores"]
    for row in np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > threshold)]:
        each: Detection = {
            "label": label_of(labels, int(found["labels"][row])),
            "score": float(scores[row]),
            "box": found["boxes"][row].tolist(),
        }
        if "masks" in found:
            each["mask"] = pasting.mask(found, row).tolist()
        if "keypoints" in found:
            each["keypoints"] = found["keypoints"][row].tolist()
        result.append(each)
    return result


class ObjectDetection(ImageTask):
    may_end_with_network = True

    def answer(self, image: np.ndarray, threshold: float | None = None) -> list[Detection]:
        outputs = self.network(image)
        found = self._postprocess(image, **outputs) if self._outputs else outputs["output"][0]
        least = self.settings["threshold"] if threshold is None else threshold
        return detections(self.labels, found, least, Pasting.of(image, self.settings))

    def difference(self, expected: Sequence[Detection], actual: Sequence[Detection]) -> float:
        """Return how far the worst detection is from its match, or else from the threshold."""
        gaps, unmatched = [0.0], list(actual)
        for each in expected:
            alike = [other for other in unmatched if other["label"] == each["label"]]
            match = min(alike, key=lambda other: _box_distance(each, other), default=None)
            if match and (distance := _distance(each, match)) <= self._margin(each):
                unmatched.remove(match)
                gaps.append(distance)
            else:
                gaps.append(self._margin(each))
        return float(np.max([*gaps, *map(self._margin, unmatched)]))

    def _margin(self, detection: Detection) -> float:
        return abs(detection["score"] - float(self.settings["threshold"]))

    def describe(self, result: Sequence[Detection]) -> list[str]:
        lines = [
            f"{each['score']:.3f} {each['label']} [{', '.join(f'{x:.0f}' for x in each['box'])}]"
            for each in result[:_MOST_LINES]
        ]
        rest = [f"and {len(result) - len(lines)} more"] if len(result) > len(lines) else []
        return lines + rest or ["nothing found"]


def _extent(detection: Detection) -> float:
    x0, y0, x1, y1 = detection["box"]
    return max(x1 - x0, y1 - y0, 1.0)


def _box_distance(a: Detection, b: Detection) -> float:
    shift = float(np.abs(np.subtract(a["box"], b["box"])).max())
    return max(shift / _extent(a), abs(a["score"] - b["score"]))


def _distance(a: Detection, b: Detection) -> float:
    """Shifts count as a share of the box's side, and a mask's pixels as a share of its square."""
    distances = [_box_distance(a, b), float(a.keys() != b.keys())]
    if "mask" in a and "mask" in b and a["mask"] != b["mask"]:
        distances.append(float(np.not_equal(a["mask"], b["mask"]).sum()) / _extent(a) ** 2)
    if "keypoints" in a and "keypoints" in b:
        distances.append(np.abs(np.subtract(a["keypoints"], b["keypoints"])).max() / _extent(a))
    return float(np.max(distances))
