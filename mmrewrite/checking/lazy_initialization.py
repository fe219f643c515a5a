"""Lazy initialisation: a layer that takes settings from its first input gets the example's.

Otherwise every probe would be a first input, and the original would have other settings for each.
"""

from __future__ import annotations

from mmrewrite.capture.model_state import ModelState
from mmrewrite.checking.lazy_attributes import unset_attributes
from mmrewrite.checking.reference import Reference, Tensors


def initialize_lazy_layers(reference: Reference, example: Tensors) -> None:
    """Make what the example sets part of the state from which every call of `reference` starts."""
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
