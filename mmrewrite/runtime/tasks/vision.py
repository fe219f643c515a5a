"""The image tasks. Each runs the parts `preprocess`, `network` and `postprocess` in turn."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmrewrite.runtime.tasks.base import Task
from mmrewrite.runtime.tasks.classification import Classification, Scored, ranked
from mmrewrite.runtime.tasks.images import read_image


class _ImageTask(Task):
    input_kind = "image"

    @classmethod
    def read(cls, source: Any, settings: Mapping[str, Any]) -> np.ndarray:
        return read_image(source)


class ImageClassification(_ImageTask, Classification):
    def answer(self, image: np.ndarray, top_k: int | None = None) -> list[Scored]:
        logits = self.parts["network"](**self.parts["preprocess"](image))
        return ranked(self.labels, self.parts["postprocess"](logits)["scores"], top_k)
