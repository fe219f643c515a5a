"""Greedy CTC decoding, around the parts `preprocess` and `network`."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from mmrewrite.errors import ConfigError
from mmrewrite.runtime.tasks.base import TaskFiles


@dataclass(frozen=True)
class _Settings:
    symbols: list[str]  # the text of each class, which is empty for the blank
    lower_case: bool
    replacements: list[list[str]]  # pairs, applied to the text in order
    samples_per_frame: int
    chunk: int  # the most samples that the network is given at once
    margin: int  # the samples at a chunk's inner edges that serve only as context


class Ctc:
    """Turns a waveform into text. A long one is read in overlapping chunks."""

    def __init__(self, files: TaskFiles):
        self._settings = _Settings(**files.settings["ctc"])
        self._preprocess, self._network = files.parts["preprocess"], files.parts["network"]

    def __call__(self, waveform: np.ndarray, language: str | None, num_beams: int | None) -> str:
        if language is not None or num_beams is not None:
            raise ConfigError("A CTC model takes neither language nor num_beams. Leave them out.")
        classes = (found for found, _ in itertools.groupby(self._classes(waveform)))
        text = "".join(self._settings.symbols[found] for found in classes).strip()
        text = text.lower() if self._settings.lower_case else text
        for old, new in self._settings.replacements:
            text = text.replace(old, new)
        return text

    def _classes(self, waveform: np.ndarray) -> list[int]:
        """Return the likeliest class of each frame."""
        size, margin = self._settings.chunk, self._settings.margin
        classes: list[int] = []
        for start in range(0, max(len(waveform) - 2 * margin, 1), size - 2 * margin):
            chunk = waveform[start : start + size]
            logits = self._network(self._preprocess(chunk)["input_values"])["logits"]
            frames = round(len(chunk) / self._settings.samples_per_frame)
            context = round(margin / len(chunk) * frames)
            stop = frames if start + size >= len(waveform) else frames - context
            classes += logits[0, context if start else 0 : stop].argmax(-1).tolist()
        return classes
