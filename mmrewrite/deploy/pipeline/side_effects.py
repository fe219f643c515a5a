"""Refuse a part that passes values on through its attributes, which a file doesn't set.

The comparison end to end misses this where the attribute holds the right value by chance, as it
does when the scenario has been tried before.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from mmrewrite.capture.locations import at
from mmrewrite.capture.structure import map_tensors
from mmrewrite.deploy.pipeline.end_to_end import Rerun, differences
from mmrewrite.deploy.pipeline.parts import Interceptor, Site, call_unchanged
from mmrewrite.deploy.pipeline.recording import Run
from mmrewrite.errors import ExportError
from mmrewrite.rewriters.module_state import Snapshot
from mmrewrite.torch_compat.tracing import version_of


@dataclass
class Writes:
    """The attributes that a part assigns, as a table and a key, and the tensors that it fills."""

    names: list[str] = field(default_factory=list)
    assigned: list[tuple[dict[Any, Any], Any]] = field(default_factory=list)
    filled: list[torch.Tensor] = field(default_factory=list)

    def __add__(self, other: Writes) -> Writes:
        names = list(dict.fromkeys(self.names + other.names))
        return Writes(names, self.assigned + other.assigned, self.filled + other.filled)


def writes_of(model: nn.Module, call: Callable[[], object]) -> Writes:
    """Return what `call` writes into the model every time, which a cache is not."""
    call()
    snapshot = Snapshot(model)
    names = snapshot.tensors()
    versions = {tensor: version_of(tensor) for tensor in names}
    call()
    filled = [tensor for tensor, version in versions.items() if version_of(tensor) != version]
    return Writes(
        [
            name.partition(".")[2]
            for name in (*snapshot.changed_names(), *map(names.get, filled))
            if name
        ],
        [(table, key) for table, key, _, _ in snapshot.changes()],
        filled,
    )


def refuse_side_outputs(writes: Mapping[Site, Writes], rerun: Rerun, expected: Run) -> None:
    """Run in PyTorch with each part's writes spoiled between its calls, and see if that shows."""
    plain = dict.fromkeys(writes, call_unchanged)
    for site, own in writes.items():
        if not own.names:
            continue
        with contextlib.suppress(Exception):
            if not differences(expected, rerun({**plain, site: _spoiling(own)}))[1]:
                continue
        if not differences(expected, rerun(plain))[1]:
            raise ExportError(
                f"The part {site.path} sets its attribute {', '.join(own.names[:4])}, and the "
                "application or another part reads that. A file sets no attribute."
                f"{at(site.line)}\nReturn the value, or name in parts= the modules that it calls."
            )


def _spoiling(writes: Writes) -> Interceptor:
    undo = contextlib.ExitStack()

    def call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        undo.close()
        result = function(*args, **kwargs)
        for table, key in writes.assigned:
            if key in table:
                undo.callback(table.__setitem__, key, value := table[key])
                is_number = type(value) in (int, float)
                table[key] = 2 * value + 1 if is_number else map_tensors(value, _spoiled)
        if writes.filled:
            result = map_tensors(result, lambda x: x.clone() if _is_filled(x, writes) else x)
        for tensor in writes.filled:
            undo.callback(tensor.data.copy_, tensor.detach().clone())
            tensor.data.copy_(_spoiled(tensor))
        return result

    return call


def _is_filled(tensor: torch.Tensor, writes: Writes) -> bool:
    memory = tensor.untyped_storage().data_ptr()
    return any(each.untyped_storage().data_ptr() == memory for each in writes.filled)


def _spoiled(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point():
        return torch.full_like(tensor, torch.nan)
    return ~tensor if tensor.dtype is torch.bool else tensor.detach() + 1
