"""What the image tasks share, and image-classification."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmrewrite.runtime.tasks.base import Task, TaskFiles
from mmrewrite.runtime.tasks.classification import Classification, Scored, ranked
from mmrewrite.runtime.tasks.images import read_image


class ImageTask(Task):
    """Runs the parts `preprocess`, `network` and `postprocess` in turn."""

    input_kind = "image"
    may_end_with_network = False  # if that names no outputs, as its result is the final one

    def __init__(self, files: TaskFiles):
        super().__init__(files)
        self._preprocess, self._network = self.parts["preprocess"], self.parts["network"]
        self._outputs = list(self.settings["outputs"])
        if self._outputs or not self.may_end_with_network:
            self._postprocess = self.parts["postprocess"]

    @classmethod
    def read(cls, source: Any, settings: Mapping[str, Any]) -> np.ndarray:
        return read_image(source)

    def network(self, image: np.ndarray) -> dict[str, Any]:
        """Run the first two parts, and return what the last one takes of the network's outputs."""
        return used_outputs(self._network(**self._preprocess(image)), self._outputs)


def used_outputs(result: Any, names: list[str]) -> dict[str, Any]:
    """Return some entries of a network's dict, or the first items of its tuple, or the whole."""
    if not names:
        return {"output": result}
    if isinstance(result, Mapping):
        return {name: result[name] for name in names}
    items = result if isinstance(result, (tuple, list)) else [result]
    return dict(zip(names, items[: len(names)], strict=True))


class ImageClassification(ImageTask, Classification):
    def answer(self, image: np.ndarray, top_k: int | None = None) -> list[Scored]:
        scores = self._postprocess(**self.network(image))["scores"]
        return ranked(self.labels, scores, top_k)
