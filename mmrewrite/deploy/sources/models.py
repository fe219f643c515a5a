"""Turn a SPEC into a model with its weights."""

from __future__ import annotations

import os
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmrewrite.core.plugins import load_plugins
from mmrewrite.core.progress import report_progress
from mmrewrite.deploy.config.files import SUFFIXES
from mmrewrite.deploy.sources import huggingface, openmmlab, vision
from mmrewrite.deploy.sources.base import SOURCES, ModelRequest, ModelSource, SourcedModel
from mmrewrite.deploy.sources.checkpoints import fit_weights, read_weights
from mmrewrite.deploy.sources.factories import from_factory
from mmrewrite.deploy.sources.recognition import remember
from mmrewrite.errors import ConfigError, RewriteError, did_you_mean, summarize

_BUILTIN: dict[str, ModelSource] = {
    "torchvision": vision.from_torchvision,
    "timm": vision.from_timm,
    "hf": huggingface.from_hub,
    "mmengine": openmmlab.from_model_config,
}


def load_model(
    spec: str,
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    trust_code: bool = False,
    options: Mapping[str, Any] | None = None,
    block_plugins: tuple[str, ...] = (),
) -> SourcedModel:
    """Build the model in eval mode. Random weights are seeded, so a SPEC always gives one model."""
    import torch

    load_plugins(block_plugins)
    report_progress(f"Loading {spec}")
    source, name = _source_of(spec.strip())
    weights = None if checkpoint is None else read_weights(Path(checkpoint))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        try:
            built = source(ModelRequest(name, weights is not None, trust_code, options or {}))
        except RewriteError:
            raise
        except (Exception, SystemExit) as error:
            raise ConfigError(
                f"Building {spec} failed{_line_in(name, error)}: {summarize(error)}"
            ) from error
    model = built if isinstance(built, SourcedModel) else SourcedModel(built)
    if not isinstance(model.module, torch.nn.Module):
        raise ConfigError(f"{spec} gave a {type(model.module).__name__}, not a torch.nn.Module.")
    if weights is not None:
        fit_weights(model.module, weights, str(checkpoint))
    model.module.eval()
    remember(model)
    return model


def _source_of(spec: str) -> tuple[ModelSource, str]:
    sources = {**_BUILTIN, **SOURCES}
    prefix, colon, name = spec.partition(":")
    if colon and prefix in sources:
        if not name.strip():
            raise ConfigError(f"{spec!r} names no model. Write {prefix}:NAME.")
        return sources[prefix], name.strip()
    if spec.endswith(SUFFIXES) and os.path.isfile(spec):
        return sources["mmengine"], spec
    if colon and all(spec.rpartition(":")):
        return lambda request: from_factory(request, did_you_mean(prefix, sources)), spec
    forms = ", ".join(f"{prefix}:NAME" for prefix in sources)
    raise ConfigError(
        f"{spec!r} is not a model. Write {forms}, file.py:factory or package.module:factory."
    )


def _line_in(name: str, error: BaseException) -> str:
    """Say where the error left the user's own file, if it passed through it."""
    file = os.path.abspath(name.rpartition(":")[0])
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
    return f" at line {lines[-1]}" if lines else ""
