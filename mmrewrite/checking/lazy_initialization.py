"""Some layers read their settings off their first input, and keep them. Let the example be that.

Otherwise every probe would be a first input, and the original would have other settings for each.
"""

from __future__ import annotations

from torch import nn

from mmrewrite.checking.model_state import ModelState
from mmrewrite.checking.reference import Reference, Tensors

_SET_ONCE = {"torchvision.ops.poolers.MultiScaleRoIAlign": ("scales", "map_levels")}


def settle(reference: Reference, example: Tensors) -> None:
    """Make what the example sets part of the state from which every call of `reference` starts."""
    unset = [(layer, name) for layer in reference.model.modules() for name in _unset(layer)]
    if not unset:
        return
    reference.run(example, restore=False)
    values = [getattr(layer, name) for layer, name in unset]
    reference.state.restore()
    for (layer, name), value in zip(unset, values, strict=True):
        setattr(layer, name, value)
    reference.state = ModelState(reference.model)


def _unset(layer: nn.Module) -> list[str]:
    kinds = (f"{kind.__module__}.{kind.__qualname__}" for kind in type(layer).__mro__)
    names = (name for kind in kinds for name in _SET_ONCE.get(kind, ()))
    return [name for name in names if getattr(layer, name, False) is None]
