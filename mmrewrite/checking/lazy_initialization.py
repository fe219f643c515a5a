"""Lazy initialisation: a layer that takes settings from its first input gets the example's.

Otherwise every probe would be a first input, and the original would have other settings for each.
"""

from __future__ import annotations

import warnings

from torch import nn

from mmrewrite.capture.model_state import ModelState
from mmrewrite.checking.lazy_attributes import unset_attributes
from mmrewrite.checking.reference import Outcome, Reference, Tensors
from mmrewrite.errors import first_few
from mmrewrite.torch_compat.tracing import is_uninitialized


def run_initialized(reference: Reference, example: Tensors) -> Outcome:
    """Make the first run. What it initialises is part of the state from which later calls start.

    torch's lazy layers keep their weights after the export too, as after any first call.
    """
    model, empty = reference.model, _without_weights(reference.model)
    is_lazy = any(map(is_uninitialized, model.modules()))
    first = reference.first_run(example)
    if filled := [name for name in empty if name not in _without_weights(model)]:
        warnings.warn(
            f"The lazy layer {first_few(filled)} had no weights. The model and the file now have "
            "the same random ones.",
            stacklevel=2,
        )
    if is_lazy:
        reference.state = ModelState(model, reference.state.everything)
        first = reference.first_run(example)
    _set_lazy_attributes(reference, example)
    return first


def _without_weights(model: nn.Module) -> list[str]:
    return [
        path or type(layer).__name__
        for path, layer in model.named_modules()
        if any(map(nn.parameter.is_lazy, [*layer.parameters(False), *layer.buffers(False)]))
    ]


def _set_lazy_attributes(reference: Reference, example: Tensors) -> None:
    layers = reference.model.modules()
    unset = [(layer, name) for layer in layers for name in unset_attributes(layer)]
    if not unset:
        return
    reference.run(example, restore=False)
    values = [getattr(layer, name) for layer, name in unset]
    reference.state.restore()
    for (layer, name), value in zip(unset, values, strict=True):
        setattr(layer, name, value)
    reference.state = ModelState(reference.model, reference.state.everything)
