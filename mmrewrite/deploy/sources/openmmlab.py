"""`mmengine:CONFIG`: a model that an OpenMMLab model config builds through mmengine's registry."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmrewrite.config.files import read_config
from mmrewrite.config.parse import import_modules
from mmrewrite.deploy.sources.base import Example, ModelRequest, Size, SourcedModel, require
from mmrewrite.deploy.sources.images import open_image, pixels_of
from mmrewrite.errors import ConfigError


def from_model_config(request: ModelRequest) -> SourcedModel:
    from mmengine.registry import MODELS, DefaultScope

    cfg = read_config(request.name, request.options)
    if not hasattr(cfg.get("model"), "get"):
        raise ConfigError(
            f"{request.name} has no `model = dict(type=...)`. If it defines the model in Python, "
            f"name the function or class that builds it: {request.name}:NAME."
        )
    notes = import_modules(cfg, Path(request.name).absolute().parent)
    scope = cfg.get("default_scope")
    if scope and scope != "mmengine":
        require(scope)
    model = copy.deepcopy(cfg.model)
    if cfg.get("data_preprocessor") and not model.get("data_preprocessor"):
        model["data_preprocessor"] = cfg.data_preprocessor  # as mmengine's Runner does
    if not request.has_checkpoint:
        notes.append(f"The model of {request.name} has random weights. Give a checkpoint.")
    with DefaultScope.overwrite_default_scope(scope):
        return mmengine_model(MODELS.build(model), _pipeline_of(cfg), scope, notes)


def mmengine_model(
    module: Any, pipeline: Sequence[Any] = (), scope: str | None = None, notes: Sequence[str] = ()
) -> SourcedModel:
    """The test pipeline and the data preprocessor stay outside the file, as they do in mmdeploy."""

    def prepare(paths: Sequence[Path], size: Size | None) -> Example:
        from mmengine.dataset import pseudo_collate

        samples = [_sample(path, size, pipeline, scope) for path in paths]
        inputs = module.data_preprocessor(pseudo_collate(samples), False)["inputs"]
        return Example((_batched(inputs, size),))

    return SourcedModel(
        module, prepare if hasattr(module, "data_preprocessor") else None, notes=notes
    )


def _pipeline_of(cfg: Any) -> list[Any]:
    dataset = (cfg.get("test_dataloader") or {}).get("dataset") or {}
    while "pipeline" not in dataset and "dataset" in dataset:  # a wrapper around another data set
        dataset = dataset["dataset"]
    steps = dataset.get("pipeline") or cfg.get("test_pipeline") or []
    return [step for step in steps if "Annotations" not in str(step.get("type"))]


def _sample(path: Path, size: Size | None, pipeline: Sequence[Any], scope: str | None) -> Any:
    from mmengine.dataset import Compose
    from mmengine.registry import DefaultScope

    if not pipeline:
        return {"inputs": pixels_of(open_image(path, size)).flip(0)}  # OpenMMLab reads BGR
    open_image(path)  # for a clear error, where the pipeline would give an obscure one
    with DefaultScope.overwrite_default_scope(scope):
        return Compose(pipeline)({"img_path": str(path), "img_id": 0})


def _batched(inputs: Any, size: Size | None) -> Any:
    import torch

    batch = (torch.stack(inputs) if isinstance(inputs, list) else inputs).float()
    if size and batch.shape[-2:] != size[::-1]:
        return torch.nn.functional.interpolate(batch, size[::-1], mode="bilinear")
    return batch
