"""Bring a detection's mask to the image's pixels. Only those above the threshold need that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Pasting:
    """A mask is where its values exceed `threshold`, and with `crops` only within its box."""

    height: int
    width: int
    threshold: float
    crops: bool

    @classmethod
    def of(cls, image: np.ndarray, settings: Mapping[str, Any]) -> Pasting:
        """Return the pasting that a task's settings ask for on an image."""
        height, width = image.shape[:2]
        threshold, crops = settings.get("mask_threshold", 0.5), settings.get("crops_masks", False)
        return cls(height, width, threshold, crops)

    def mask(self, found: Mapping[str, np.ndarray], row: int) -> np.ndarray:
        """Return zeros and ones for the image. A mask is stretched over any `mask_boxes`."""
        values = found["masks"][row].reshape(found["masks"].shape[-2:])
        if "mask_boxes" not in found:
            return (values if values.dtype == bool else values > self.threshold).astype(np.uint8)
        values, kept = values.astype(np.float32), []
        box, frame = found["boxes"][row], found["mask_boxes"][row]
        for axis, length in enumerate((self.height, self.width)):
            lines = np.arange(length)
            if self.crops:
                lines = lines[(lines >= box[1 - axis]) & (lines < box[3 - axis])]
            lines, values = _stretched(values, axis, lines, frame[1 - axis], frame[3 - axis])
            kept.append(lines)
        mask = np.zeros((self.height, self.width), np.uint8)
        mask[np.ix_(*kept)] = values > self.threshold
        return mask


def _stretched(
    values: np.ndarray, axis: int, lines: np.ndarray, start: float, end: float
) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate at the centres of the lines that `values` reach, with zeros beyond their edge."""
    length = values.shape[axis]
    with np.errstate(all="ignore"):  # an empty box reaches no line
        places = (lines + 0.5 - start) / (end - start) * length + 0.5
    reached = (places > 0) & (places < length + 1)
    first = places[reached].astype(np.int64)
    share = np.expand_dims(places[reached] - first, 1 - axis).astype(np.float32)
    padded = np.pad(values, [(1, 1) if dim == axis else (0, 0) for dim in (0, 1)])
    mixed = padded.take(first, axis) * (1 - share) + padded.take(first + 1, axis) * share
    return lines[reached], mixed
