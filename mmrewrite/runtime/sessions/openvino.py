"""Run OpenVINO's files. Its telemetry is never loaded."""

from __future__ import annotations

import functools
import importlib
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmrewrite.runtime.cache import CacheSession
from mmrewrite.runtime.loader import Buffer, BufferSession, NotRunnable, Session

_TELEMETRY = "openvino_telemetry"
BEAM_INDEX = "beam_idx"  # a stateful decoder's last input: the row of its cache for each sequence


def import_openvino() -> Any:
    """Importing it reports to Intel, unless its telemetry package seems to be absent."""
    absent = object()
    before = sys.modules.get(_TELEMETRY, absent)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[_TELEMETRY]
        if before is not absent:
            sys.modules[_TELEMETRY] = before  # type: ignore[assignment]


def _buffer(tensor: Any) -> Buffer:
    return Buffer(tensor, tuple(tensor.shape), lambda: tensor.data)


def compile_model(
    files: Sequence[Path], device: str, half: bool, threads: int | None, exact: bool = False
) -> Any:
    """`files` are the graph and its weights. With `half`, a GPU computes in 16 bits.

    Unless `exact`, the inputs of layers with compressed weights are rounded to int8.
    """
    core = import_openvino().Core()
    # Left to itself, it computes in 16 bits wherever the hardware can.
    config: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32"}
    if device == "CPU":
        config |= {"INFERENCE_NUM_THREADS": threads} if threads else {}
    elif not any(f"{name}.".startswith(f"{device}.") for name in core.available_devices):
        raise NotRunnable(f"OpenVINO finds no device {device} here.")
    elif half or device.startswith("NPU"):  # an NPU has no float32, and rejects the hint
        config = {}
    if exact and not device.startswith("NPU"):
        config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0
    model = core.read_model(*files)
    if model.get_variables() and device == "CPU":  # or it keeps a key-value cache in 8 bits
        config["KV_CACHE_PRECISION"] = "f32"
    return core.compile_model(model, device, config)


class OpenVinoSession(BufferSession):
    """Runs a compiled model."""

    def __init__(self, model: Any):
        self._openvino = import_openvino()
        self._request, self._outputs = model.create_infer_request(), model.outputs
        self._lock = threading.Lock()  # a request has one set of buffers

    def __call__(self, inputs: Sequence[Any], keep: int = 0) -> Sequence[Any]:
        request, returned = self._request, len(self._outputs) - keep
        with self._lock:
            if not keep:
                return request.infer(list(inputs)).to_tuple()
            # The request writes into new tensors, so that the next call leaves them alone.
            kept = [self._new_tensor(output) for output in self._outputs[returned:]]
            for index, tensor in enumerate(kept, returned):
                request.set_output_tensor(index, tensor)
            given = [x.handle if isinstance(x, Buffer) else self._tensor_of(x) for x in inputs]
            results = request.infer(given, share_outputs=True).to_tuple()
            arrays = [array.copy() for array in results[:returned]]
            return [*arrays, *map(_buffer, kept)]

    def _tensor_of(self, array: Any) -> Any:
        """Given an array, a request would copy it into the tensor that it last had: a stream's."""
        return self._openvino.Tensor(array)

    def _new_tensor(self, output: Any) -> Any:
        shape = output.partial_shape
        return self._openvino.Tensor(output.element_type, shape.get_min_shape())


class StatefulSession(CacheSession):
    """Runs a decoder whose cache is in `variables`. A plain call passes the cache in and out."""

    def __init__(self, model: Any, variables: Sequence[str]):
        self._model, self._variables = model, list(variables)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        request, count = self._model.create_infer_request(), len(self._variables)
        states = {state.name: state for state in request.query_state()}
        for name, array in zip(self._variables, inputs[-count:], strict=True):
            if array.size:
                states[name].state = import_openvino().Tensor(array)
        outputs = _step(request, inputs[:-count])
        return [*outputs, *(states[name].state.data.copy() for name in self._variables)]

    def with_cache(self, empty: Sequence[np.ndarray], capacity: int) -> Session:
        return functools.partial(_step, self._model.create_infer_request())


def _step(request: Any, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    return request.infer([*inputs, np.arange(len(inputs[0]), dtype=np.int32)]).to_tuple()
