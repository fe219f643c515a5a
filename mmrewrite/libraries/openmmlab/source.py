"""The model source `mmengine:CONFIG`: what an OpenMMLab model config builds."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmrewrite import ConfigError, plugins
from mmrewrite.libraries.openmmlab.imports import import_codebase, repair_imports
from mmrewrite.plugins import Example, ModelRequest, SourcedModel, open_image


def _recognize(module: torch.nn.Module, trust_code: bool) -> SourcedModel | None:
    is_mmengines = hasattr(module, "data_preprocessor") and hasattr(module, "test_step")
    return _with_pipeline(module) if is_mmengines else None


@plugins.register_model_source("mmengine", recognize=_recognize)
def from_model_config(request: ModelRequest) -> SourcedModel:
    """Build the config's `model` through mmengine's registry, with its test pipeline."""
    from mmengine.registry import MODELS, DefaultScope

    repair_imports()  # for the config's `custom_imports`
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
    if not request.has_checkpoint:
        notes.append(f"The model of {request.name} has random weights. Give a checkpoint.")
    with DefaultScope.overwrite_default_scope(scope):
        return _with_pipeline(MODELS.build(model), _pipeline_of(cfg), scope, notes)


def _with_pipeline(
    module: Any, pipeline: Sequence[Any] = (), scope: str | None = None, notes: Sequence[str] = ()
) -> SourcedModel:
    """The test pipeline and the data preprocessor stay outside the file, as they do in mmdeploy."""

    def prepare(paths: Sequence[Path], size: tuple[int, int] | None) -> Example:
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


def _sample(
    path: Path, size: tuple[int, int] | None, pipeline: Sequence[Any], scope: str | None
) -> Any:
    from mmengine.dataset import Compose
    from mmengine.registry import DefaultScope

    if not pipeline:
        pixels = torch.from_numpy(np.array(open_image(path, size)))
        return {"inputs": pixels.permute(2, 0, 1).flip(0).contiguous()}  # OpenMMLab reads BGR
    image = open_image(path)  # for a clear error, where the pipeline would give an obscure one
    given = {"img_path": str(path), "img_id": 0}
    if scope == "mmpose":  # a top-down model crops a person's box, here the whole image
        given |= {"bbox": np.float32([[0, 0, *image.size]]), "bbox_score": np.ones(1, np.float32)}
    with DefaultScope.overwrite_default_scope(scope):
        return Compose(pipeline)(given)


def _batched(inputs: Any, size: tuple[int, int] | None) -> Any:
    batch = (torch.stack(inputs) if isinstance(inputs, list) else inputs).float()
    if size and batch.shape[-2:] != size[::-1]:
        return torch.nn.functional.interpolate(batch, size[::-1], mode="bilinear")
    return batch
