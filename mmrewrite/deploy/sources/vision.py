"""`torchvision:NAME` and `timm:NAME`. `NAME.TAG` asks for published weights."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mmrewrite.deploy.sources.base import Example, ModelRequest, Size, SourcedModel, require
from mmrewrite.deploy.sources.images import as_batch, open_image, pixels_of
from mmrewrite.deploy.sources.state_dicts import StateDict, renamed
from mmrewrite.deploy.sources.torchvision_builders import build_without_download
from mmrewrite.errors import ConfigError, did_you_mean, summarize


def from_torchvision(request: ModelRequest) -> SourcedModel:
    models = require("torchvision").models
    name, _, tag = request.name.partition(".")
    if name.lower() not in models.list_models():
        hint = did_you_mean(name, models.list_models())
        raise ConfigError(f"torchvision has no model {name!r}.{hint}")
    published = models.get_model_weights(name).__members__
    if tag and tag.upper() not in published:
        raise ConfigError(f"{name} has no weights {tag!r}. Use one of {', '.join(published)}.")
    weights = published.get(tag.upper() or "DEFAULT")
    builder = models.get_model_builder(name)
    if weights and not request.options.get("quantize"):
        weights = weights.meta.get("unquantized", weights)
    options = {"weights": weights if tag else None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        options["weights_backbone"] = None  # the default would download
    options |= request.options
    try:
        if request.has_checkpoint:
            module, unused = build_without_download(builder, options)
        else:
            module, unused = builder(**options), set()
    except OSError as error:
        raise _not_fetched(request, error) from error
    family = builder.__module__.split(".")[2]
    default = weights and f"torchvision:{name}.DEFAULT"
    notes = _untrained(request, bool(tag), default)
    if request.has_checkpoint and not (options["weights"] or options.get("weights_backbone")):
        notes += _default_settings(request, module, default)
    transform = weights.transforms() if weights else None

    def prepare(paths: Sequence[Path], size: Size | None) -> Example:
        images = [_transformed(transform, path, size) for path in paths]
        return Example((images,)) if family == "detection" else as_batch(images)

    side = getattr(transform, "crop_size", [224])[0]
    takes_images = family not in ("video", "optical_flow")
    return SourcedModel(
        module,
        prepare if takes_images else None,
        example=[f"1x3x{side}x{side}"] if takes_images else [],
        notes=notes,
        convert_weights=partial(_torchvision_weights, module, unused),
    )


def _default_settings(request: ModelRequest, module: Any, spec: str | None) -> list[str]:
    """A state dict doesn't tell whether its model began as the published one."""
    if hasattr(module, "transform_input") and "transform_input" not in request.options:
        setting = "transform_input=True"
    elif type(module).__module__.startswith("torchvision.models.detection."):
        setting = "their own settings for batch norm"
    else:
        return []
    return [
        f"{request.name} is built as for training from scratch, and published weights may need "
        f"{setting}. If the checkpoint began as those, use {spec}, which downloads nothing."
    ]


def _torchvision_weights(module: Any, unused: set[str], weights: StateDict) -> StateDict:
    """Auxiliary heads serve only training, so a checkpoint may have them or not."""
    if getattr(module, "aux_classifier", None) and not any("aux_classifier." in k for k in weights):
        module.aux_classifier = None
    old_densenet = re.compile(r"(denselayer\d+\.(?:norm|conv))\.(?=[12]\.)")  # as published
    return renamed(weights, lambda key: None if key in unused else old_densenet.sub(r"\1", key))


def _transformed(transform: Any, path: Path, size: Size | None) -> Any:
    if transform and not size:
        return transform(open_image(path))
    image = pixels_of(open_image(path, size)) / 255
    if not hasattr(transform, "mean"):
        return image
    return require("torchvision").transforms.functional.normalize(
        image, transform.mean, transform.std
    )


def from_timm(request: ModelRequest) -> SourcedModel:
    timm = require("timm")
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
        raise _not_fetched(request, error) from error
    default = f"timm:{architecture}.{module.pretrained_cfg.get('tag')}" if tagged else None
    return dataclasses.replace(timm_model(module), notes=_untrained(request, published, default))


def timm_model(module: Any) -> SourcedModel:
    require("timm")
    from timm.data import create_transform, resolve_model_data_config

    data = resolve_model_data_config(module)
    channels = data["input_size"][0]

    def prepare(paths: Sequence[Path], size: Size | None) -> Example:
        resized = {"input_size": (channels, size[1], size[0])} if size else {}
        transform = create_transform(**{**data, **resized})
        mode = "L" if channels == 1 else "RGB"
        return as_batch([transform(open_image(path, mode=mode)) for path in paths])

    return SourcedModel(module, prepare, example=["x".join(map(str, (1, *data["input_size"])))])


def _untrained(request: ModelRequest, published: bool, spec: str | None) -> list[str]:
    if published or request.has_checkpoint or {"weights", "pretrained"} & request.options.keys():
        return []
    other = f", or use {spec} to download published weights" if spec else ""
    return [f"{request.name} has random weights. Give --checkpoint{other}."]


def _not_fetched(request: ModelRequest, error: Exception) -> ConfigError:
    return ConfigError(
        f"The weights of {request.name} could not be downloaded ({summarize(error)}). "
        "Check the network, or give --checkpoint."
    )
