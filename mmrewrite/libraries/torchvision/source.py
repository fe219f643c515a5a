"""The model source `torchvision:NAME`. `NAME.TAG` asks for published weights."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mmrewrite import ConfigError
from mmrewrite.libraries.published_weights import download_error, random_weights_note
from mmrewrite.libraries.torchvision.builders import build_without_download
from mmrewrite.libraries.torchvision.tasks import tasks_of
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


def _recognize(module: Any, trust_code: bool) -> SourcedModel | None:
    """A detector holds its own preprocessing. That of other models is known only by their name."""
    forward = getattr(getattr(type(module), "forward", None), "__module__", None) or ""
    if forward.startswith("torchvision.models.detection.") and hasattr(module, "transform"):
        return SourcedModel(module, tasks=tasks_of(module, "detection", None))
    return None


@register_model_source("torchvision", recognize=_recognize)
def from_torchvision(request: ModelRequest) -> SourcedModel:
    """Build a torchvision model, with the image transform of its published weights."""
    models = import_library("torchvision").models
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
        raise download_error(request, error) from error
    family = builder.__module__.split(".")[2]
    default = weights and f"torchvision:{name}.DEFAULT"
    notes = random_weights_note(request, bool(tag), default)
    if request.has_checkpoint and not (options["weights"] or options.get("weights_backbone")):
        notes += _default_settings(request, module, default)
    transform = weights.transforms() if weights else None

    def prepare(paths: Sequence[Path], size: tuple[int, int] | None) -> Example:
        images = [_transformed(transform, path, size) for path in paths]
        return Example((images,)) if family == "detection" else batch_images(images)

    side = getattr(transform, "crop_size", [224])[0]
    takes_images = family not in ("video", "optical_flow")
    return SourcedModel(
        module,
        prepare if takes_images else None,
        example=[f"1x3x{side}x{side}"] if takes_images else [],
        notes=notes,
        convert_weights=partial(_torchvision_weights, module, unused),
        tasks=tasks_of(module, family, weights),
    )


def _default_settings(request: ModelRequest, module: Any, spec: str | None) -> list[str]:
    """Warn of settings that a checkpoint may need, as a state dict doesn't record them."""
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


def _torchvision_weights(module: Any, unused: set[str], weights: dict[str, Any]) -> dict[str, Any]:
    """Auxiliary heads serve only training, so a checkpoint may have them or not."""
    if getattr(module, "aux_classifier", None) and not any("aux_classifier." in k for k in weights):
        module.aux_classifier = None
    old_densenet = re.compile(r"(denselayer\d+\.(?:norm|conv))\.(?=[12]\.)")  # as published
    for key in list(weights):  # in place, which keeps the layers' versions in `_metadata`
        value = weights.pop(key)
        if key not in unused:
            weights[old_densenet.sub(r"\1", key)] = value
    return weights


def _transformed(transform: Any, path: Path, size: tuple[int, int] | None) -> Any:
    from torchvision.transforms.functional import normalize, to_tensor

    if transform and not size:
        return transform(open_image(path))
    image = to_tensor(open_image(path, size))
    return normalize(image, transform.mean, transform.std) if hasattr(transform, "mean") else image
