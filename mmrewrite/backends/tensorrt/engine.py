"""Build and run an engine through the `tensorrt` package, version 10 or later.

This follows the bindings' signatures. It has not been run on a GPU.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorrt as trt

from mmrewrite.backends.tensorrt.plan import Profile


class _Log(trt.ILogger):
    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            self.errors = [*self.errors[-3:], message]

    def require(self, result: Any, what: str) -> Any:
        """The bindings report failure by returning None or False."""
        if result is None or result is False:
            raise RuntimeError(f"{what} failed. {' '.join(self.errors)}")
        return result


_LOG = _Log()  # TensorRT keeps the first logger that it is given


def _load_plugins(library: str | None) -> None:
    if library:
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    trt.init_libnvinfer_plugins(_LOG, "")


def build_engine(
    files: Sequence[str], shapes: Profile, workspace: int | None, library: str | None
) -> None:
    _load_plugins(library)
    builder = trt.Builder(_LOG)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _LOG)
    if not parser.parse_from_file(files[0]):
        raise RuntimeError(" ".join(str(parser.get_error(n)) for n in range(parser.num_errors)))
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            raise RuntimeError(
                f"The values of the input {tensor.name} decide a shape, so the engine would need "
                "their range. Pass a Python number instead, or build it with trtexec."
            )
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    if workspace:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    if shapes:
        profile = builder.create_optimization_profile()
        for name, bounds in shapes.items():
            profile.set_shape(name, *bounds)
        config.add_optimization_profile(profile)
    engine = _LOG.require(builder.build_serialized_network(network, config), "Building the engine")
    Path(files[1]).write_bytes(bytes(engine))


class _Output(trt.IOutputAllocator):
    """TensorRT asks for the memory as it runs, since an output's size may follow the data."""

    def __init__(self) -> None:
        trt.IOutputAllocator.__init__(self)
        self.memory: Any = None
        self.shape: tuple[int, ...] = ()

    def reallocate_output(self, name: str, memory: Any, size: int, alignment: int) -> int:
        import torch

        if self.memory is None or self.memory.numel() < size:
            self.memory = torch.empty(max(size, 1), dtype=torch.uint8, device="cuda")
        return int(self.memory.data_ptr())

    def reallocate_output_async(
        self, name: str, memory: Any, size: int, alignment: int, stream: Any
    ) -> int:
        return self.reallocate_output(name, memory, size, alignment)

    def notify_shape(self, name: str, shape: Any) -> None:
        self.shape = tuple(shape)

    def read(self, dtype: Any) -> Any:
        import numpy as np

        count = int(np.prod(self.shape)) * np.dtype(dtype).itemsize
        if not count:
            return np.empty(self.shape, dtype)
        return self.memory[:count].cpu().numpy().view(dtype).reshape(self.shape)


class Engine:
    """A session. torch provides the device's memory and the stream."""

    def __init__(
        self, path: Path, inputs: Sequence[str], outputs: Sequence[str], library: str | None
    ):
        _load_plugins(library)
        self.lock = threading.Lock()  # the context and the outputs' memory serve one call at a time
        self.runtime = trt.Runtime(_LOG)
        engine = self.runtime.deserialize_cuda_engine(path.read_bytes())
        self.engine = _LOG.require(engine, "Reading the engine")
        self.context = _LOG.require(engine.create_execution_context(), "Starting the engine")
        present = set(map(engine.get_tensor_name, range(engine.num_io_tensors)))
        self.inputs = {name: index for index, name in enumerate(inputs) if name in present}
        self.outputs = {name: _Output() for name in outputs}
        for name, output in self.outputs.items():
            self.context.set_output_allocator(name, output)

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        with self.lock:
            return self._run(arrays)

    def _run(self, arrays: Sequence[Any]) -> list[Any]:
        import torch

        context, stream, held = self.context, torch.cuda.current_stream(), []
        for name, index in self.inputs.items():
            array = arrays[index].astype(self._dtype(name))
            _LOG.require(context.set_input_shape(name, array.shape), f"Shaping {name}")
            held.append(torch.tensor(array if array.size else [0], device="cuda"))  # never null
            _LOG.require(context.set_tensor_address(name, held[-1].data_ptr()), f"Passing {name}")
        _LOG.require(context.execute_async_v3(stream.cuda_stream), "Running the engine")
        stream.synchronize()
        return [output.read(self._dtype(name)) for name, output in self.outputs.items()]

    def _dtype(self, name: str) -> Any:
        return trt.nptype(self.engine.get_tensor_dtype(name))
