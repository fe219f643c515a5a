"""Run a model without leaving a mark on it."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from mmrewrite.comparison import identical
from mmrewrite.rewriters.module_state import Snapshot, refill
from mmrewrite.torch_compat.gpus import gpus_in_use
from mmrewrite.torch_compat.precision import in_full_precision
from mmrewrite.torch_compat.quiet import quiet_libraries
from mmrewrite.torch_compat.tracing import storage_of
from mmrewrite.torch_compat.watching import dense_tensors


class ModelState:
    """A model's attributes and the values of its buffers. Weights are copied only if written to.

    `everything` is as for a `Snapshot`.
    """

    def __init__(self, model: nn.Module, everything: bool = False):
        self._snapshot, self.everything = Snapshot(model, everything), everything
        held = self._snapshot.tensors()
        self.parameters = {t: name for t, name in held.items() if isinstance(t, nn.Parameter)}
        self.parameters |= {tensor: name for name, tensor in model.named_parameters()}
        self.names = held | self.parameters
        self._values: dict[torch.Tensor, torch.Tensor] = {}
        self._data = {tensor: tensor.data for tensor in dense_tensors(list(self.names))}
        self._attributes = {tensor: dict(vars(tensor)) for tensor in self._data}
        arrays = self._snapshot.arrays() if everything else {}
        self._arrays = {name: (array, array.copy()) for name, array in arrays.items()}
        for tensor in self.names:
            if tensor not in self.parameters and not nn.parameter.is_lazy(tensor):
                self.keep(tensor)

    def keep(self, tensor: torch.Tensor) -> None:
        if tensor not in self._values and tensor.layout is torch.strided and not tensor.is_meta:
            self._values[tensor] = self._data.get(tensor, tensor).detach().clone()

    def written(self) -> dict[torch.Tensor, torch.Tensor]:
        """Map each tensor that holds other values now to the values that it had."""
        known = self._rebound() | self._values
        return {now: before for now, before in known.items() if not identical(now, before)}

    def has_changed(self) -> bool:
        return bool(self.reassigned() or self._rebound() or self.written())

    def _rebound(self) -> dict[torch.Tensor, torch.Tensor]:
        """Map each tensor whose `.data` has been assigned to the one that it had."""
        return {now: data for now, data in self._data.items() if _place(now) != _place(data)}

    def reassigned(self) -> list[str]:
        return self._snapshot.changed_names() + list(self.written_arrays())

    def written_arrays(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return each NumPy array that holds other values now, by name, with those that it had."""
        return {n: (a, was) for n, (a, was) in self._arrays.items() if a.tobytes() != was.tobytes()}

    def restore(self) -> None:
        self._snapshot.restore()
        for array, values in self.written_arrays().values():
            array[...] = values
        for tensor, data in self._rebound().items():
            tensor.data = data
        for tensor, attributes in self._attributes.items():
            refill(vars(tensor), attributes)
        for tensor, before in self.written().items():
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                if tensor.shape == before.shape and tensor.dtype == before.dtype:
                    tensor.copy_(before)
                else:
                    tensor.data = before.clone()


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


@contextlib.contextmanager
def restoring(model: nn.Module) -> Iterator[ModelState]:
    """Yield the model's state, and put the model back to it on exit."""
    state = ModelState(model)
    try:
        yield state
    finally:
        state.restore()


@contextlib.contextmanager
def exporting(model: nn.Module) -> Iterator[None]:
    """The conditions of an export or a check: eval mode, full precision and no library's logs."""
    with in_eval_mode(model), in_full_precision(), quiet_libraries():
        yield


@contextlib.contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and on exit put back its attributes and the random generators."""
    snapshot, states = Snapshot(model), (random.getstate(), np.random.get_state())
    flags = {m: m.training for m in model.modules() if hasattr(m, "training")}  # unless frozen
    with torch.random.fork_rng(devices=gpus_in_use()):
        try:
            if any(flags.values()):
                with contextlib.suppress(NotImplementedError):  # an exported module has no modes
                    model.eval()
            yield
        finally:
            if flags and all(
                flags.values()
            ):  # for a train() that undoes what its eval() did to the weights
                with contextlib.suppress(NotImplementedError):
                    model.train()
            snapshot.restore()
            for module, flag in flags.items():  # the snapshot leaves out lazy layers
                module.training = flag
            random.setstate(states[0])
            np.random.set_state(states[1])
