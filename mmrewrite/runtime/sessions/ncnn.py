"""Run ncnn's files. Its arrays keep the batch apart from their other axes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmrewrite.runtime.loader import Artifact

_REDUCED_PRECISION = (
    "use_fp16_packed", "use_fp16_storage", "use_fp16_arithmetic", "use_bf16_packed",
    "use_bf16_storage",
)  # fmt: skip


class NcnnSession:
    """The settings give each input's and output's batch axis, and each output's dtype and shape."""

    def __init__(self, folder: Path, artifact: Artifact, threads: int | None):
        import ncnn

        self.net, self.mat, self.settings = ncnn.Net(), ncnn.Mat, artifact.settings
        self.net.opt.use_vulkan_compute = False
        self.net.opt.num_threads = threads or self.net.opt.num_threads
        for name in () if self.settings["half"] else _REDUCED_PRECISION:
            setattr(self.net.opt, name, False)
        layers, weights = (str(folder / name) for name in artifact.files)
        if self.net.load_param(layers) or self.net.load_model(weights):
            raise RuntimeError("its layers or weights can't be read")

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        with self.net.create_extractor() as extractor:
            for array, blob in zip(arrays, self.settings["inputs"], strict=True):
                array = np.ascontiguousarray(array, "int32" if array.dtype.kind in "iu" else "f4")
                extractor.input(blob["name"], self.mat(array, blob["batch_axis"]).clone())
            return [_extract(extractor, blob) for blob in self.settings["outputs"]]


def _extract(extractor: Any, blob: Any) -> Any:
    status, mat = extractor.extract(blob["name"])
    if status or mat.empty():
        raise RuntimeError(f"it could not compute {blob['name']} (status {status})")
    array = mat.numpy(batch_index=blob["batch_axis"]).astype(blob["dtype"])
    # It has no scalars, and some layers drop an axis of size 1.
    return array if array.ndim == len(blob["shape"]) else array.reshape(blob["shape"])
