"""Find the preprocessing that belongs to a model that is already built."""

from __future__ import annotations

import weakref
from typing import Any

from mmrewrite.deploy.sources import huggingface, openmmlab, vision
from mmrewrite.deploy.sources.base import SourcedModel

_loaded: weakref.WeakValueDictionary[int, SourcedModel] = weakref.WeakValueDictionary()


def remember(model: SourcedModel) -> None:
    """Have `describe` return `model` for its module, for as long as somebody holds `model`."""
    _loaded[id(model.module)] = model


def describe(module: Any, trust_code: bool = False) -> SourcedModel:
    """A library's model keeps its own preprocessing, whoever built it."""
    if known := _loaded.get(id(module)):
        return known
    if getattr(module, "pretrained_cfg", None):
        return vision.timm_model(module)
    if getattr(module, "name_or_path", None) and hasattr(module, "main_input_name"):
        return huggingface.transformers_model(module, module.name_or_path, trust_code)
    if hasattr(module, "data_preprocessor") and hasattr(module, "test_step"):
        return openmmlab.mmengine_model(module)
    return SourcedModel(module)
