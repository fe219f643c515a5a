"""The model source `ultralytics:FILE`, for an architecture's YAML or a `.pt` checkpoint."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmrewrite import ConfigError
from mmrewrite.libraries.published_weights import random_weights_note
from mmrewrite.libraries.ultralytics.loading import from_architecture, from_checkpoint
from mmrewrite.libraries.ultralytics.network import (
    PREDICT_OPTIONS,
    Network,
    letterboxed,
    predict_options,
)
from mmrewrite.libraries.ultralytics.tasks import Detector
from mmrewrite.plugins import (
    Example,
    ModelRequest,
    SourcedModel,
    batch_images,
    did_you_mean,
    open_image,
    register_model_source,
)

_ARCHITECTURE_OPTIONS = ("nc", "kpt_shape")


def _recognize(module: Any, trust_code: bool) -> SourcedModel | None:
    kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(module).__mro__}
    if "ultralytics.nn.tasks.BaseModel" in kinds:
        return _described(module, {})
    if "ultralytics.engine.model.Model" not in kinds:
        return None
    if not hasattr(module.model, "forward"):
        raise ConfigError(f"This YOLO holds {module.model}, which is exported. Open its .pt file.")
    own = {key: value for key, value in module.overrides.items() if key in PREDICT_OPTIONS}
    return _described(module.model, own)


@register_model_source("ultralytics", recognize=_recognize)
def from_ultralytics(request: ModelRequest) -> SourcedModel:
    """Build or open a model. The options are those of `predict`, and entries of a YAML file."""
    name, suffix = request.name, Path(request.name).suffix.lower()
    if re.search(r"\w\w:/", name) or suffix not in (".pt", ".yaml", ".yml"):
        raise ConfigError(
            f"{name!r} is not the name of a local .yaml or .pt file. Write, for example, "
            "ultralytics:yolo11n.yaml, or ultralytics:best.pt with --trust-code."
        )
    known = PREDICT_OPTIONS + (() if suffix == ".pt" else _ARCHITECTURE_OPTIONS)
    for key in request.options.keys() - set(known):
        hint = did_you_mean(key, known) or f" Use {', '.join(known)}."
        raise ConfigError(f"{name} has no option {key!r}.{hint}")
    changes = {key: value for key, value in request.options.items() if key not in PREDICT_OPTIONS}
    options = {key: value for key, value in request.options.items() if key in PREDICT_OPTIONS}
    if suffix == ".pt":
        model = from_checkpoint(name, request.trust_code).model
    else:
        model = from_architecture(name, request.trust_code, changes).model
    if options.get("nms") is False:
        if getattr(model.model[-1], "one2one_cv2", None) is None:
            raise ConfigError(f"{name} has no head that works without NMS. Remove nms=False.")
        model.end2end = True
    notes = random_weights_note(request, suffix == ".pt", None)
    return dataclasses.replace(_described(model, options), notes=notes)


def _described(model: Any, given: Mapping[str, Any]) -> SourcedModel:
    network, options = Network(model), predict_options(model, given)
    channels, (height, width) = model.yaml.get("channels", 3), options["imgsz"]
    # Classifiers crop, and RT-DETR stretches.
    is_letterboxed = hasattr(model.model[-1], "reg_max") and channels in (1, 3)

    def prepare(paths: Sequence[Path], size: tuple[int, int] | None) -> Example:
        images = (open_image(path, mode="L" if channels == 1 else "RGB") for path in paths)
        return batch_images(
            [letterboxed(x, size[::-1] if size else (height, width)) for x in images]
        )

    def convert(weights: dict[str, Any]) -> dict[str, Any]:
        """The state dict is that of a `YOLO`, or of its `model`."""
        prefix = "" if any(key.startswith("model.model.") for key in weights) else "model."
        return {prefix + key: value for key, value in weights.items()}

    return SourcedModel(
        network,
        prepare if is_letterboxed else None,
        example=[f"1x{channels}x{height}x{width}"],
        convert_weights=convert,
        tasks=[Detector(network, options)] if Detector.fits(model) else [],
    )
