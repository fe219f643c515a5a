"""Run LiteRT's files. They take and give 32 bits where the model has 64."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np


class LiteRtSession:
    """`dtypes` are those of the model's outputs."""

    def __init__(self, path: Path, dtypes: Sequence[str], threads: int | None):
        from ai_edge_litert.interpreter import Interpreter

        self._interpreter = interpreter = Interpreter(str(path), num_threads=threads)
        interpreter.allocate_tensors()
        self._inputs = [(each["index"], each["dtype"]) for each in interpreter.get_input_details()]
        indices = [each["index"] for each in interpreter.get_output_details()]
        self._outputs = list(zip(indices, dtypes, strict=True))

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        interpreter = self._interpreter
        for array, (index, dtype) in zip(arrays, self._inputs, strict=True):
            interpreter.set_tensor(index, np.asarray(array, dtype))
        interpreter.invoke()
        return [np.asarray(interpreter.get_tensor(i), dtype) for i, dtype in self._outputs]
