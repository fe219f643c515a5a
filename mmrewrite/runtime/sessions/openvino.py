"""Run OpenVINO's files. Its telemetry is never loaded."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmrewrite.runtime.loader import Buffer, BufferSession, NotRunnable

_TELEMETRY = "openvino_telemetry"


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


class OpenVinoSession(BufferSession):
    """`files` are the graph and its weights. With `half`, a GPU computes in 16 bits."""

    def __init__(self, files: Sequence[Path], device: str, half: bool, threads: int | None):
        self._openvino = import_openvino()
        core = self._openvino.Core()
        # Left to itself, it computes in 16 bits wherever the hardware can.
        config: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32"}
        if device == "CPU":
            config |= {"INFERENCE_NUM_THREADS": threads} if threads else {}
        elif not any(f"{name}.".startswith(f"{device}.") for name in core.available_devices):
            raise NotRunnable(f"OpenVINO finds no device {device} here.")
        elif half or device.startswith("NPU"):  # an NPU has no float32, and rejects the hint
            config = {}
        model = core.compile_model(core.read_model(*files), device, config)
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
