"""Let a plain `DynamicCache` of transformers stand for the cache that a file was exported with."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmrewrite.runtime.signature import TensorSpec
from mmrewrite.runtime.structure import Layout, Record, parts, rebuild

# How the cache was made, and whether `generate` is to return it. No result depends on them.
_BOOKKEEPING = ("layer_class_to_replicate", "_is_user_defined")


NOTHING = object()  # the keys or the values of a layer that has seen no token


def with_empty_arrays(specs: Sequence[TensorSpec], inputs: list[Any]) -> list[Any]:
    """Put an array of no tokens in the place of each `NOTHING`, to fit the other inputs."""
    sizes = {
        axis: size
        for spec, value in zip(specs, inputs, strict=True)
        for axis, size in zip(spec.shape, getattr(value, "shape", ()), strict=False)
        if isinstance(axis, str)
    }

    def empty(spec: TensorSpec) -> np.ndarray:
        shape = [sizes.get(n, 0) if isinstance(n, str) else n or 0 for n in spec.shape]
        return np.zeros([*shape[:-2], 0, shape[-1]], spec.dtype_name.replace("bfloat16", "float32"))

    return [empty(spec) if x is NOTHING else x for spec, x in zip(specs, inputs, strict=True)]


def like_exported(layout: Layout, value: Any, may_be_empty: bool) -> tuple[Layout, Any]:
    """Return a layout and a value to match in the place of these, if the value is such a cache.

    One without layers gets them, as in the model's own call. With `may_be_empty`, layers that have
    seen no token count as holding empty tensors.
    """
    is_list = "list" in layout  # of keys and values, as a text-generation decoder takes it
    if type(value).__name__ != "DynamicCache" or not (is_list or "record" in layout):
        return layout, value
    layers = layout if is_list else layout["record"].get("layers", {"list": []})
    if any(each.get("type", "DynamicLayer") != "DynamicLayer" for each in parts(layers).values()):
        return layout, value
    if not value.layers and value.layer_class_to_replicate:
        value.layers += [value.layer_class_to_replicate() for _ in parts(layers)]
    if any(type(layer).__name__ != "DynamicLayer" for layer in value.layers):
        return layout, value
    if may_be_empty and not any(layer.is_initialized for layer in value.layers):
        return layout, rebuild(layout, defaultdict(lambda: NOTHING))  # type: ignore[arg-type]
    if is_list:
        return layout, [{"key": layer.keys, "value": layer.values} for layer in value.layers]
    exported, given = (
        {key: item for key, item in fields.items() if key not in _BOOKKEEPING}
        for fields in (layout["record"], vars(value))
    )
    return {**layout, "record": exported}, Record(**given)
