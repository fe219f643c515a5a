"""Open a deployment and call it as the model was called."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from mmrewrite.errors import ExportError, RewriteError, summarize
from mmrewrite.runtime.binding import check_values, flat_inputs, has_limits
from mmrewrite.runtime.loader import BufferSession
from mmrewrite.runtime.opening import Opened, open_parts
from mmrewrite.runtime.signature import TensorSpec
from mmrewrite.runtime.state import check_counter, check_stream, counters_of, starting_state
from mmrewrite.runtime.structure import rebuild

_WIDER = {"bfloat16": "float32", "complex32": "complex64"}  # for the dtypes that NumPy lacks
_SHAPES_KEPT = 1024


class Runner:
    """A deployed function. Call it with the model's arguments, with arrays for its tensors.

    The result has the structure of the model's. A call outside the sizes and values that were
    checked raises `ExportError`. Several threads may call one runner at once; if the model has
    state, their calls take turns. `backend` is the backend's name.
    """

    def __init__(self, opened: Opened):
        self.backend = opened.loader.name
        self._signature, self._session = opened.part.signature, opened.session
        self._inputs, self._outputs = self._signature.given_inputs, self._signature.given_outputs
        self._bits = opened.loader.integer_bits
        self._limited = [
            (index, spec)
            for index, spec in enumerate(self._inputs)
            if has_limits(self._signature, spec, self._bits)
        ]
        self._dtypes = {
            spec.name: np.dtype(_WIDER.get(spec.dtype_name, spec.dtype_name))
            for spec in (*self._inputs, *self._outputs)
        }
        layouts = [self._signature.arguments.get(name) for name in self._signature.positional]
        flat = [{"tensor": index} for index in range(len(self._inputs))]
        # The usual call has just the file's inputs, in order, and needs no matching.
        self._flat_arguments = len(flat) if layouts[: len(flat)] == flat else None
        self._allowed: set[tuple[Any, ...]] = set()  # shapes that have passed their check
        self._initial = self._state = opened.initial_state
        self._counters = counters_of(self._signature, self._bits)
        self._lock = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_flat = len(args) == self._flat_arguments and not kwargs
        given = args if is_flat else flat_inputs(self._signature, args, kwargs)
        outputs = self._advance(inputs := list(map(self._accept, given, self._inputs)))
        if updates := self._signature.updates:
            by_name = {spec.name: out for spec, out in zip(self._outputs, outputs, strict=True)}
            for spec, value in zip(self._inputs, inputs, strict=True):
                if spec.name in updates:
                    self._write(value, by_name[updates[spec.name]])
        return rebuild(self._signature.result, outputs)

    def reset(self) -> None:
        """Go back to the state that the model had when it was exported."""
        with self._lock:
            self._state = self._initial

    def new_stream(self) -> Self:
        """Return a runner on the same weights, with a state of its own that has been reset."""
        other = copy.copy(self)
        other._state, other._lock = self._initial, threading.Lock()
        return other

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{spec.name}: {list(spec.shape)}" for spec in specs)
            for specs in (self._inputs, self._outputs)
        )
        return f"<Runner on {self.backend}: ({inputs}) -> ({outputs})>"

    def _advance(self, inputs: list[Any]) -> list[Any]:
        """Return the outputs, and go on to the next state."""
        if not self._initial:
            return self._run(inputs, ())[0]
        with self._lock:
            state = self._state
            if state is self._initial:
                state = starting_state(self._signature, state, inputs)
            for index in self._counters:
                check_counter(self._signature.state_inputs[index], state[index], self._bits)
            outputs, self._state = self._run(inputs, state)
        return outputs

    def _admit(self, values: Sequence[Any]) -> None:
        """Raise `ExportError` unless the file takes inputs and state of these shapes."""
        shapes = tuple([value.shape for value in values])
        if shapes not in self._allowed:
            check_stream(self._signature, values)
            if len(self._allowed) < _SHAPES_KEPT:
                self._allowed.add(shapes)

    def _run(self, inputs: list[Any], state: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
        """Return the outputs and the next state."""
        self._admit([*inputs, *state])
        arrays = list(map(self._to_file, inputs, self._inputs))
        for index, spec in self._limited:
            check_values(self._signature, spec, arrays[index], self._bits)
        try:
            if state and isinstance(self._session, BufferSession):
                results = self._session([*arrays, *state], len(state))
            else:
                results = self._session([*arrays, *state])
            if len(results) != len(self._signature.outputs):
                raise ValueError(f"it gave {len(results)} outputs")
            return list(map(self._from_file, results, self._outputs)), results[len(self._outputs) :]
        except RewriteError:
            raise
        except Exception as error:
            raise ExportError(
                f"{self.backend} failed on this input ({summarize(error)}). Check that the model "
                "itself accepts it."
            ) from error

    # `mmrewrite.load` overrides these four, to take and give tensors.

    def _accept(self, value: Any, spec: TensorSpec) -> Any:
        if not isinstance(value, (np.ndarray, np.generic)):
            raise ExportError(
                f"{spec.name} must be a NumPy array, not a {type(value).__name__}. Convert it; "
                "for tensors, there is mmrewrite.load."
            )
        dtype = self._dtypes[spec.name]
        if value.dtype != dtype and value.dtype.name not in (dtype.name, spec.dtype_name):
            raise ExportError(f"{spec.name} must be {dtype}, not {value.dtype}. Convert it.")
        return value

    def _to_file(self, value: Any, spec: TensorSpec) -> np.ndarray:
        array = np.asarray(value, self._dtypes[spec.name], "C")
        if array.dtype.kind != "c":
            return array
        pairs = np.stack([array.real, array.imag], -1)
        return pairs.astype("float16") if spec.dtype_name == "complex32" else pairs

    def _from_file(self, array: np.ndarray, spec: TensorSpec) -> Any:
        dtype = self._dtypes[spec.name]
        if dtype.kind == "c":
            return np.array(array, np.finfo(dtype).dtype, order="C").view(dtype)[..., 0]
        return np.asarray(array, dtype) if array.flags.writeable else np.array(array, dtype)

    def _write(self, target: Any, value: Any) -> None:
        if target.flags.writeable:
            target[...] = value


def load(
    work_dir: str | os.PathLike[str],
    *,
    part: str | None = None,
    threads: int | None = None,
    trust_code: bool = False,
) -> Runner:
    """Open a deployment, and return a runner that takes and gives NumPy arrays.

    `part` names one function of a deployment that has several, or one part of a pipeline. Files
    that are programs need `trust_code`; without it, the ONNX file beside a TensorRT engine is run
    in its place, with a warning. No model code is needed, and nothing is unpickled.
    """
    opened = open_parts(work_dir, lambda manifest: manifest.variants_of(part), threads, trust_code)
    return runner_of(opened, Runner)


def runner_of(opened: Sequence[Opened], kind: type[Runner]) -> Runner:
    """Return a runner of the class `kind` for a model, or one over such runners for variants."""
    if not opened[0].part.variant:
        return kind(opened[0])
    from mmrewrite.runtime.part_runner import PartRunner

    return PartRunner(opened, kind)
