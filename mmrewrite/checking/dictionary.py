"""The constants that a model compares, clamps or indexes its inputs with: a fuzzer's dictionary."""

from __future__ import annotations

import math
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from mmrewrite.capture.locations import current_line
from mmrewrite.torch_compat.quantized import is_packed, unpack
from mmrewrite.torch_compat.watching import Call, dense_tensors

FEW = 16  # elements in a tensor of thresholds

COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le")
_THRESHOLDS = (
    *COMPARISONS,
    *("bucketize", "clamp", "clamp_max", "clamp_min", "floor_divide", "fmod", "hardshrink"),
    *("hardtanh", "histc", "huber_loss", "isin", "maximum", "minimum", "remainder"),
    *("searchsorted", "smooth_l1_loss", "softplus", "softshrink", "threshold"),
)
# These take order, symmetry or the like for granted, without testing it.
_TRUSTING = ("searchsorted", "bucketize", "histogram", "_bag", "linalg", "cholesky", "sparse")
_SPECIAL_INDICES = ("ignore_index", "padding_idx")


@dataclass
class Uses:
    """What a model does with the values of one input.

    `constants` maps each that they meet, in order, to whether it met them as integers.
    `is_trusted` says that they reach an operator that relies on their structure.
    """

    constants: dict[float, bool] = field(default_factory=dict)
    is_trusted: bool = False


class Dictionary:
    """Runs operator calls, and follows each input's values through them to fill in `uses`."""

    def __init__(self, inputs: Sequence[torch.Tensor]):
        self.uses = [Uses() for _ in inputs]
        self._sources: Any = WeakTensorKeyDictionary()
        for number, tensor in enumerate(inputs):
            self._sources[tensor] = frozenset([number])

    def __call__(self, call: Call) -> Any:
        reached = [tensor for tensor in call.tensors if tensor in self._sources]
        if not reached:
            return call.run()
        for operand, constant in self._constants(call, reached):
            if abs(constant) < 1e30 and operand.dtype is not torch.bool:
                for number in self._sources.get(operand, ()):
                    self.uses[number].constants.setdefault(
                        constant, not operand.is_floating_point()
                    )
        result = call.run()
        sources = frozenset().union(*(self._sources[tensor] for tensor in reached))
        if call.operator.namespace != "aten" or any(word in call.name for word in _TRUSTING):
            for number in sources:
                self.uses[number].is_trusted = True
        for tensor in dense_tensors(result):
            self._sources[tensor] = sources
        return result

    def _constants(
        self, call: Call, reached: Sequence[torch.Tensor]
    ) -> Iterator[tuple[torch.Tensor, float]]:
        name, named = call.name, call.named
        if name == "_local_scalar_dense":
            yield from ((reached[0], number) for number in _literals_of_caller())
        if name in _THRESHOLDS or named.get("rounding_mode"):
            for value in named.values():
                if not (torch.is_tensor(value) and value in self._sources):
                    yield from ((reached[0], number) for number in numbers_in(value))
        for index, size in _lookups(name, named):
            special = [named[key] for key in _SPECIAL_INDICES if named.get(key) is not None]
            if not index.is_floating_point():
                yield from ((index, number) for number in (*special, size - 1, -size))


def numbers_in(value: Any) -> list[float]:
    """The numbers in an argument that is one, or a small tensor."""
    if torch.is_tensor(value):
        is_few = value.numel() <= FEW and value.layout is torch.strided
        return [n for item in value.flatten().tolist() for n in numbers_in(item)] if is_few else []
    return [value] if type(value) in (int, float) and math.isfinite(value) else []


def _lookups(name: str, named: dict[str, Any]) -> list[tuple[torch.Tensor, int]]:
    """Each tensor of indices in a call, with the size of the axis that it indexes."""
    if "embedding" in name and "weight" in named:
        weight = named["weight"]
        return [(named["indices"], len(unpack(weight).integers if is_packed(weight) else weight))]
    table: Any = named.get("self")
    if not torch.is_tensor(table) or not table.dim():
        return []
    if "ignore_index" in named:
        return [(named["target"], table.shape[min(1, table.dim() - 1)])]
    if torch.is_tensor(named.get("index")):
        return [(named["index"], table.shape[named["dim"]] if "dim" in named else table.numel())]
    pairs = zip(named["indices"], table.shape, strict=False) if name.startswith("index") else ()
    return [(index, size) for index, size in pairs if index is not None]


def _literals_of_caller() -> list[float]:
    """A number that leaves torch is compared in Python, probably by the function that took it."""
    line, frames = current_line(), traceback.walk_stack(None)
    frame = next((f for f, _ in frames if line and f.f_code.co_filename == line.file), None)
    groups = (
        item if isinstance(item, (tuple, frozenset)) else [item]
        for item in (frame.f_code.co_consts if frame else ())
    )
    return [number for group in groups for item in group for number in numbers_in(item)]
