"""The model source `timm:NAME`. `NAME.TAG` asks for published weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from mmrewrite import ConfigError
from mmrewrite.libraries.published_weights import download_error, random_weights_note
from mmrewrite.libraries.timm.tasks import Classifier
from mmrewrite.plugins import (
    Example,
    ModelRequest,
    SourcedModel,
    batch_images,
    did_you_mean,
    import_library,
    open_image,
    register_model_source,
)


def _recognize(module: nn.Module, trust_code: bool) -> SourcedModel | None:
    return _with_transform(module) if getattr(module, "pretrained_cfg", None) else None


@register_model_source("timm", recognize=_recognize)
def from_timm(request: ModelRequest) -> SourcedModel:
    """Build a timm model, with the image transform that its data config describes."""
    timm = import_library("timm")
    name = request.name.removeprefix("timm/")
    elsewhere = ":" in name  # "hf-hub:owner/name" or "local-dir:folder"
    architecture, _, tag = name.partition(".")
    tagged = [] if elsewhere else timm.list_pretrained(f"{architecture}.*")
    if not elsewhere and not timm.is_model(architecture):
        hint = did_you_mean(architecture, timm.list_models())
        raise ConfigError(f"timm has no model {architecture!r}.{hint}")
    if not elsewhere and tag and name not in tagged:
        raise ConfigError(f"timm has no weights {name!r}.{did_you_mean(name, tagged)}")
    published = bool(tag) or elsewhere
    options = {"pretrained": published and not request.has_checkpoint, **request.options}
    try:
        module = timm.create_model(name, **options)
    except OSError as error:
        raise download_error(request, error) from error
    default = f"timm:{architecture}.{module.pretrained_cfg.get('tag')}" if tagged else None
    return dataclasses.replace(
        _with_transform(module), notes=random_weights_note(request, published, default)
    )


def _with_transform(module: nn.Module) -> SourcedModel:
    timm = import_library("timm")
    data = timm.data.resolve_model_data_config(module)
    channels = data["input_size"][0]

    def prepare(paths: Sequence[Path], size: tuple[int, int] | None) -> Example:
        resized = {"input_size": (channels, size[1], size[0])} if size else {}
        transform = timm.data.create_transform(**{**data, **resized})
        mode = "L" if channels == 1 else "RGB"
        return batch_images([transform(open_image(path, mode=mode)) for path in paths])

    example = ["x".join(map(str, (1, *data["input_size"])))]
    tasks = [Classifier(module)] if getattr(module, "num_classes", 0) else []
    return SourcedModel(module, prepare, example=example, tasks=tasks)
