"""mmengine's `InstanceData`, with a number of instances that follows the data."""

from __future__ import annotations

from typing import Any

import torch

from mmrewrite.plugins import replaces

_INSTANCES = "mmengine.structures.instance_data.InstanceData"


@replaces(f"{_INSTANCES}.__setattr__", uses="Sized len __setattr__")
def set_field_of_any_length(origin: Any, self: Any, name: str, value: Any) -> Any:
    """The original only asserts that all fields have one length, which takes the data to know."""
    if name in ("_metainfo_fields", "_data_fields"):
        return NotImplemented
    return self.set_field(value, name)


@replaces(f"{_INSTANCES}.__len__", uses="_data_fields values")
def count_instances(origin: Any, self: Any) -> Any:
    """The size of a field, which `len` would turn into a plain number."""
    fields = (getattr(self[key], "tensor", self[key]) for key in sorted(self.keys()))
    return next((field.shape[0] for field in fields if torch.is_tensor(field)), NotImplemented)


@replaces(f"{_INSTANCES}.__getitem__", uses="metainfo items BoolTypeTensor")
def select_instances(origin: Any, self: Any, item: Any) -> Any:
    """Index each field. The original takes a class of boxes apart into a list, one by one."""
    fields = dict(self.items())
    is_index = isinstance(item, slice) or (isinstance(item, torch.Tensor) and item.ndim == 1)
    if not is_index or not all(torch.is_tensor(getattr(v, "tensor", v)) for v in fields.values()):
        return NotImplemented
    return type(self)(metainfo=self.metainfo, **{key: fields[key][item] for key in sorted(fields)})
