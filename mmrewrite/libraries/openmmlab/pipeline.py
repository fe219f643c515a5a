"""A model config's test pipeline and data preprocessor, run by the library's own code."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch


def dataset_of(cfg: Any, loader: str = "test_dataloader") -> Mapping[str, Any]:
    """Return the config of a loader's data set, inside any wrappers, or an empty dict."""
    dataset = (cfg.get(loader) or {}).get("dataset") or {}
    while "pipeline" not in dataset and (dataset.get("dataset") or dataset.get("datasets")):
        dataset = dataset.get("dataset") or dataset["datasets"][0]
    return dataset


def type_of(step: Mapping[str, Any]) -> str:
    """Return a config's `type` without its scope. It may be given as a class."""
    kind = step.get("type")
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def steps_of(cfg: Any) -> list[Any]:
    """Return the configs of the test pipeline's steps, less those that load annotations."""
    steps = dataset_of(cfg).get("pipeline") or cfg.get("test_pipeline") or []
    return [step for step in steps if "Annotation" not in type_of(step)]


@dataclass(frozen=True, eq=False)
class Pipeline:
    """`steps` are configs, which are built in the registries of `scope`."""

    steps: Sequence[Any]
    scope: str | None
    preprocessor: Any

    @cached_property
    def transforms(self) -> list[Any]:
        from mmengine.dataset import Compose
        from mmengine.registry import DefaultScope

        with DefaultScope.overwrite_default_scope(self.scope):
            return list(Compose(copy.deepcopy(list(self.steps))).transforms)

    def batch(self, records: Sequence[Mapping[str, Any]]) -> Any:
        """Return the `inputs` and `data_samples` for a data set's records.

        Each has an `img_path`, or an `img` in BGR order.
        """
        from mmengine.dataset import pseudo_collate
        from mmengine.registry import DefaultScope

        with DefaultScope.overwrite_default_scope(self.scope):
            samples = [self._sample({"img_id": 0, "img_path": "", **each}) for each in records]
        return self.preprocessor(pseudo_collate(samples), False)

    def of_image(self, image: np.ndarray) -> Any:
        """Return the batch for one decoded RGB image."""
        return self.batch([{"img": np.ascontiguousarray(image[..., ::-1])}])

    def _sample(self, record: dict[str, Any]) -> Any:
        if not self.steps:
            return {"inputs": torch.from_numpy(record["img"]).permute(2, 0, 1).contiguous()}
        if "img" in record:
            record |= dict.fromkeys(("img_shape", "ori_shape"), record["img"].shape[:2])
        elif not any(type_of(step).startswith("Load") for step in self.steps):
            from mmcv import imread  # the data set, such as CIFAR, holds arrays

            return self._sample({**record, "img": imread(record["img_path"])})
        for step, transform in zip(self.steps, self.transforms, strict=True):
            if "img" in record and type_of(step) == "LoadImageFromFile":
                record["img"] = _as_loaded(record["img"], transform)
            else:
                record = transform(record)
        return record

    def stretched_to(self, size: tuple[int, int]) -> Pipeline:
        """Return the pipeline that gives this height and width for any image."""
        kinds = [type_of(step) for step in self.steps]
        dropped = () if any("Crop" in kind for kind in kinds) else ("Resize", "Pad")
        *first, last = (x for x in self.steps if not any(name in type_of(x) for name in dropped))
        unpadded = copy.deepcopy(self.preprocessor)
        unpadded.pad_size_divisor, unpadded.test_cfg = 1, None
        steps = [*first, {"type": "Resize", "scale": size[::-1]}, last]
        return replace(self, steps=steps, preprocessor=unpadded)


def _as_loaded(image: np.ndarray, loader: Any) -> np.ndarray:
    if loader.color_type.startswith("grayscale") and image.ndim == 3:
        from mmcv import bgr2gray

        image = bgr2gray(image)
    return image.astype(np.float32) if loader.to_float32 else image
