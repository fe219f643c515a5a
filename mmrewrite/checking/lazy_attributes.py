"""The attributes that layers of model libraries set on their first call."""

from __future__ import annotations

_ATTRIBUTES: dict[str, tuple[str, ...]] = {}


def register_lazy_attributes(layer: str, *attributes: str) -> None:
    """Declare attributes that are None until a layer's first call sets them for good.

    `layer` is the module and name of its class. The check gives them the values that the example
    does, and doesn't take them for state.
    """
    _ATTRIBUTES[layer] = attributes


def unset_attributes(layer: object) -> list[str]:
    """Return the names of the declared attributes that `layer` has not set yet."""
    kinds = (f"{kind.__module__}.{kind.__qualname__}" for kind in type(layer).__mro__)
    names = (name for kind in kinds for name in _ATTRIBUTES.get(kind, ()))
    return [name for name in names if getattr(layer, name, False) is None]
