"""The model source `mmengine:CONFIG`: what an OpenMMLab model config builds."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmrewrite import ConfigError, plugins
from mmrewrite.libraries.openmmlab.imports import import_codebase
from mmrewrite.libraries.openmmlab.pipeline import Pipeline, steps_of
from mmrewrite.libraries.openmmlab.tasks.images import tasks_of
from mmrewrite.libraries.openmmlab.tasks.labels import class_names
from mmrewrite.plugins import Example, ModelRequest, SourcedModel, open_image

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class ConfiguredModel(SourcedModel):
    """A model with the config that it was built from, and that config's test pipeline."""

    cfg: Any = None
    pipeline: Pipeline | None = None


def _recognize(module: Any, trust_code: bool) -> SourcedModel | None:
    if not (hasattr(module, "data_preprocessor") and hasattr(module, "test_step")):
        return None
    return SourcedModel(module, _preparer(Pipeline((), None, module.data_preprocessor)))


@plugins.register_model_source("mmengine", recognize=_recognize)
def from_model_config(request: ModelRequest) -> SourcedModel:
    """Build the config's `model` through mmengine's registry, with its test pipeline."""
    from mmengine.registry import MODELS, DefaultScope

    cfg, notes = plugins.read_model_config(request.name, request.options)
    if not hasattr(cfg.get("model"), "get"):
        raise ConfigError(
            f"{request.name} has no `model = dict(type=...)`. If it defines the model in Python, "
            f"name the function or class that builds it: {request.name}:NAME."
        )
    scope = cfg.get("default_scope")
    if scope and scope != "mmengine":
        import_codebase(scope)
    model = copy.deepcopy(cfg.model)
    if cfg.get("data_preprocessor") and not model.get("data_preprocessor"):
        model["data_preprocessor"] = cfg.data_preprocessor  # as mmengine's Runner does
    _drop_downloads(model)
    if not request.has_checkpoint:
        notes.append(f"The model of {request.name} has random weights. Give a checkpoint.")
    with DefaultScope.overwrite_default_scope(scope):
        module = MODELS.build(model)
    if not hasattr(module, "data_preprocessor"):
        return ConfiguredModel(module, notes=notes, cfg=cfg)
    pipeline = Pipeline(steps_of(cfg), scope, module.data_preprocessor)
    tasks = tasks_of(module, pipeline, partial(class_names, cfg, request.metadata))
    return ConfiguredModel(
        module, _preparer(pipeline), notes=notes, tasks=tasks, cfg=cfg, pipeline=pipeline
    )


def _drop_downloads(config: Any) -> None:
    """Unset what has a constructor fetch weights. Only `init_weights` reads `init_cfg`."""
    if isinstance(config, dict):
        if config.get("pretrained") is True:  # timm's and transformers' models
            config["pretrained"] = False
        if config.get("teacher_ckpt"):
            config["teacher_ckpt"] = None
    if isinstance(config, (dict, list, tuple)):
        for inner in config.values() if isinstance(config, dict) else config:
            _drop_downloads(inner)


def _preparer(pipeline: Pipeline) -> Callable[[Sequence[Path], Size | None], Example]:
    """The test pipeline and the data preprocessor stay outside the file, as they do in mmdeploy."""

    def prepare(paths: Sequence[Path], size: Size | None) -> Example:
        return example_of(pipeline, [_record(pipeline, path, size) for path in paths], size)

    return prepare


def _record(pipeline: Pipeline, path: Path, size: Size | None) -> dict[str, Any]:
    if not pipeline.steps:
        return {"img": np.array(open_image(path, size))[..., ::-1].copy()}  # OpenMMLab reads BGR
    image = open_image(path)  # for a clear error, where the pipeline would give an obscure one
    given: dict[str, Any] = {"img_path": str(path)}
    if pipeline.scope == "mmpose":  # a top-down model crops a person's box, here the whole image
        box = np.array([[0, 0, *image.size]], np.float32)
        given |= {"bbox": box, "bbox_score": np.ones(1, np.float32)}
    return given


def example_of(pipeline: Pipeline, records: Sequence[Any], size: Size | None) -> Example:
    """Return the model's input for a data set's records, stretched to `size` if that is given."""
    inputs = pipeline.batch(records)["inputs"]
    batch = (torch.stack(inputs) if isinstance(inputs, list) else inputs).float()
    if size and batch.shape[-2:] != size[::-1]:
        batch = torch.nn.functional.interpolate(batch, size[::-1], mode="bilinear")
    return Example((batch,))
