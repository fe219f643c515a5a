"""Calibration data from a config's validation set, through the model's test pipeline."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from typing import Any

from mmrewrite import ConfigError
from mmrewrite.libraries.openmmlab.pipeline import Pipeline
from mmrewrite.libraries.openmmlab.source import Size, example_of
from mmrewrite.plugins import summarize

_LOADERS = ("val_dataloader", "test_dataloader")
# What a record says of the image. A top-down pose model also crops the `bbox`.
_KEYS = ("img", "img_path", "bbox", "bbox_score")


def calibration_keys(cfg: Any, pipeline: Pipeline, size: Size | None) -> dict[str, Any]:
    """Return `data` and `preprocess` for `calib_config`. An image is read only when it is used."""
    loader = next((name for name in _LOADERS if (cfg.get(name) or {}).get("dataset")), None)
    advice = "Set calib_config.data to a folder of images, or give --calib-dataset-cfg."
    if loader is None:
        raise ConfigError(f"{cfg.filename} has no val_dataloader to calibrate INT8 on. {advice}")
    try:
        dataset = _built(copy.deepcopy(cfg[loader]["dataset"]), pipeline.scope)
        count = len(dataset)
    except Exception as error:
        raise ConfigError(
            f"The data set of {loader} in {cfg.filename} can't be opened to calibrate INT8 "
            f"({summarize(error, 200)}). {advice}"
        ) from error

    def preprocess(index: int) -> Any:
        record = dataset.get_data_info(index)
        return example_of(pipeline, [{key: record[key] for key in _KEYS if key in record}], size)

    return {"data": range(count), "preprocess": preprocess}


def _built(config: Any, scope: str | None) -> Any:
    from mmengine.registry import DATASETS

    def disarm(dataset: Mapping[str, Any]) -> None:
        """Leave out its own pipeline, and keep CIFAR and MNIST from downloading themselves."""
        for inner in filter(None, (dataset.get("dataset"), *(dataset.get("datasets") or ()))):
            disarm(inner)
        kind = dataset["type"]
        kind = registry.get(kind) if isinstance(kind, str) else kind
        changes: dict[str, Any] = {"pipeline": []} if "pipeline" in dataset else {}
        if kind and "download" in inspect.signature(kind).parameters:
            changes["download"] = False
        dataset.update(changes)  # type: ignore[attr-defined]

    with DATASETS.switch_scope_and_registry(scope) as registry:
        disarm(config)
        return registry.build(config)
