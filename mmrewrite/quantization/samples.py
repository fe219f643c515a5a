"""Calibration samples: taken one at a time, checked, and named in every error."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map

from mmrewrite.capture.structure import Flattener, map_tensors, named_tensors
from mmrewrite.errors import RewriteError, summarize
from mmrewrite.quantization.errors import CalibrationError

_PLAIN = (tuple, list, dict)  # an array inside any other object stays an array


@dataclass(frozen=True)
class Sample:
    """The arguments of one call of the model, and what to call them in a message."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""

    @classmethod
    def of(cls, item: Any, name: str) -> Sample:
        """Take a tuple or list of arguments, a dict of keywords, an `Inputs`, or one argument."""
        if hasattr(item, "args") and hasattr(item, "kwargs"):
            own = item.name if isinstance(item, Sample) else ""
            return cls(tuple(item.args), dict(item.kwargs or {}), own or name)
        if isinstance(item, Mapping):
            return cls((), dict(item), name)
        return cls(tuple(item) if type(item) in (tuple, list) else (item,), {}, name)

    def mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Sample:
        """Return a copy with `change` applied to each tensor and each numeric array."""
        given = tree_map(
            _as_tensor, (self.args, self.kwargs), is_leaf=lambda item: type(item) not in _PLAIN
        )
        args, kwargs = map_tensors(given, change)
        return Sample(args, kwargs, self.name)

    def tensors(self) -> dict[str, torch.Tensor]:
        return dict([*named_tensors(self.args, "argument"), *named_tensors(self.kwargs)])

    def run(self, model: nn.Module) -> Any:
        """Call the model on a copy, as it may write into its inputs."""
        copy = self.mapped(torch.clone)
        try:
            return model(*copy.args, **copy.kwargs)
        except CalibrationError as error:
            raise CalibrationError(f"Calibration {self.name} can't be used: {error}") from None
        except RewriteError:
            raise
        except Exception as error:
            raise CalibrationError(
                f"The model fails on calibration {self.name} ({self}): {summarize(error)}. "
                "A sample holds the arguments of one call, with a batch axis and without labels."
            ) from error

    def __str__(self) -> str:
        parts = [f"{path}: {_describe(tensor)}" for path, tensor in self.tensors().items()]
        return ", ".join(parts) or "no tensors"


def checked_samples(
    items: Iterable[Any], model: nn.Module, like: Sample | None = None
) -> Iterator[Sample]:
    """Yield copies on the model's device. Each must have the ranks of `like`, or of the first."""
    if isinstance(items, (str, bytes, Mapping)) or not isinstance(items, Iterable):
        raise CalibrationError(
            "Calibration inputs are an iterable of samples, such as [(x,), (y,)], "
            f"not a {type(items).__name__}."
        )
    weight = next(model.parameters(), None)
    device = None if weight is None else weight.device
    count = 0
    for count, item in enumerate(items, 1):
        # A loader may fill one buffer again and again, and some samples are kept.
        sample = Sample.of(item, f"sample {count - 1}").mapped(
            lambda tensor: tensor.detach().to(device, copy=True)
        )
        like = like or sample
        _check(sample, like)
        yield sample
    if not count:
        raise CalibrationError(
            "The calibration data is empty. Give at least one sample, and some dozens if you can. "
            "A generator is empty once it has been used."
        )


def _check(sample: Sample, like: Sample) -> None:
    tensors, expected = sample.tensors(), like.tensors()
    if not tensors:
        kinds = ", ".join(type(item).__name__ for item in (*sample.args, *sample.kwargs.values()))
        raise CalibrationError(
            f"Calibration {sample.name} holds no tensor or array, only: {kinds or 'nothing'}. "
            "Preprocess it as the model expects."
        )
    has_values = any(map(torch.numel, tensors.values()))  # beside which a cache may be empty
    for path, tensor in tensors.items():
        other = expected.get(path, tensor)
        if tensor.dim() != other.dim() or tensor.is_floating_point() != other.is_floating_point():
            problem = f"is {_describe(tensor)}, but in {like.name} it is {_describe(other)}"
        elif not tensor.numel() and (other is tensor or other.numel()) and not has_values:
            problem = f"is empty, {_describe(tensor)}"
        elif tensor.is_floating_point() and (tensor.isnan() | tensor.isposinf()).any():
            problem = "holds NaN or infinity"  # minus infinity is usual in a mask
        else:
            continue
        raise CalibrationError(
            f"In calibration {sample.name}, {path} {problem}. Correct the sample or leave it out."
        )


def may_be_held_out(index: int) -> bool:
    """One sample in four may be set aside, to measure the error on."""
    return index % 4 == 1


class Reservoir:
    """Keeps an even, repeatable choice of at most `size` of the samples that it is offered."""

    def __init__(self, size: int):
        self.size, self.offered = size, 0
        self.kept: list[Sample] = []
        self._random = random.Random(0)

    def offer(self, sample: Sample) -> Sample | None:
        """Return the sample that there is no room for, which may be an earlier one."""
        self.offered += 1
        if len(self.kept) < self.size:
            self.kept.append(sample)
            return None
        index = self._random.randrange(self.offered)
        if index < self.size:
            self.kept[index], sample = sample, self.kept[index]
        return sample


def outputs_in(result: Any) -> dict[str, torch.Tensor]:
    """Return what an exported file would output, by dotted path: tensors, arrays and numbers."""
    flattener = Flattener(results=True)
    flattener.add(result)
    return {
        ".".join(path): leaf if torch.is_tensor(leaf) else torch.from_numpy(np.array(leaf))
        for path, leaf in flattener.leaves
        if torch.is_tensor(leaf) or np.asarray(leaf).dtype.kind in "biufc"
    }


def _as_tensor(value: Any) -> Any:
    """Turn a numeric array into a tensor, in float32 if it has NumPy's default of float64."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        return value
    tensor = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def _describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {list(tensor.shape)}"
