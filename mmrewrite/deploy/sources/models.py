"""Turn a SPEC into a model with its weights."""

from __future__ import annotations

import dataclasses
import os
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from mmrewrite.config.files import SUFFIXES
from mmrewrite.core.plugins import load_plugins
from mmrewrite.core.progress import report_progress
from mmrewrite.deploy.sources.base import (
    ModelRequest,
    ModelSource,
    SourcedModel,
    remember,
    sources_by_prefix,
    unwrapped,
)
from mmrewrite.deploy.sources.checkpoints import read_checkpoint
from mmrewrite.deploy.sources.factories import from_factory
from mmrewrite.deploy.sources.state_dicts import find_state_dict
from mmrewrite.deploy.sources.weights import load_weights
from mmrewrite.errors import ConfigError, RewriteError, did_you_mean, summarize


def load_model(
    spec: str,
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    checkpoint_key: str | None = None,
    trust_code: bool = False,
    options: Mapping[str, Any] | None = None,
    block_plugins: tuple[str, ...] = (),
) -> SourcedModel:
    """Build the model in eval mode. Random weights are seeded, so a SPEC always gives one model.

    `checkpoint_key` chooses among several sets of weights in the checkpoint, such as `model_ema`.
    """
    if checkpoint_key is not None and checkpoint is None:
        raise ConfigError(
            "--checkpoint-key chooses weights in a checkpoint. Give --checkpoint too."
        )
    load_plugins(block_plugins)
    report_progress(f"Loading {spec}")
    source, name = _source_of(spec.strip())
    saved = None if checkpoint is None else read_checkpoint(Path(checkpoint))
    metadata = saved if isinstance(saved, Mapping) else {}
    request = ModelRequest(name, checkpoint is not None, trust_code, options or {}, metadata)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        try:
            built = source(request)
        except RewriteError:
            raise
        except (Exception, SystemExit) as error:
            raise ConfigError(
                f"Building {spec} failed{_line_in(name, error)}: {summarize(error)}"
            ) from error
    model = built if isinstance(built, SourcedModel) else SourcedModel(built)
    if not isinstance(model.module, torch.nn.Module):
        raise ConfigError(f"{spec} gave a {type(model.module).__name__}, not a torch.nn.Module.")
    if checkpoint is not None:
        model = _with_weights(model, saved, str(checkpoint), checkpoint_key)
    unwrapped(model.module).eval()
    remember(model)
    return model


def _with_weights(model: SourcedModel, saved: Any, file: str, key: str | None) -> SourcedModel:
    weights, notes = find_state_dict(saved, model.module, file, key)
    try:
        weights = model.convert_weights(weights) if model.convert_weights else weights
    except Exception as error:
        raise ConfigError(
            f"{file} doesn't fit the model ({summarize(error, 200)}). Check the model's name."
        ) from error
    load_weights(model.module, weights, file)
    return dataclasses.replace(model, notes=[*model.notes, *notes])


def _source_of(spec: str) -> tuple[ModelSource, str]:
    sources = sources_by_prefix()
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
