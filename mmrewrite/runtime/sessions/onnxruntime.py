"""Run an ONNX file in ONNX Runtime, for any backend that writes one."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from mmrewrite.core.telemetry import disable_telemetry
from mmrewrite.runtime.cache import CacheSession
from mmrewrite.runtime.loader import Buffer, BufferSession, NotRunnable, Session

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"

# Options that are only numbers and switches. Others can name a library or an address to call.
_PLAIN_OPTIONS = {
    CUDA: {
        "arena_extend_strategy", "cudnn_conv1d_pad_to_nc1d", "cudnn_conv_algo_search",
        "cudnn_conv_use_max_workspace", "device_id", "do_copy_in_default_stream", "fuse_conv_bias",
        "gpu_mem_limit", "prefer_nhwc", "sdpa_kernel", "use_tf32",
    },
}  # fmt: skip

# Each session has its own threads. Left to spin for tens of milliseconds after a call, they take
# the cores from the next part and from the application.
_SPIN_MICROSECONDS = 200
_UNKNOWN_OPERATOR = re.compile(r"([\w.]+):(\w+)\(-?\d+\) is not a registered function/op")


def options_may_run_code(providers: object) -> bool:
    """Say whether a manifest's `providers` have an option that is not known to be harmless."""
    return not isinstance(providers, dict) or not all(
        isinstance(options, dict) and options.keys() <= _PLAIN_OPTIONS.get(name, set())
        for name, options in providers.items()
    )


def installed_version() -> str | None:
    """Return ONNX Runtime's version. It is imported only if its build has another name."""
    try:
        return metadata.version("onnxruntime")
    except metadata.PackageNotFoundError:
        with contextlib.suppress(ImportError):
            return str(importlib.import_module("onnxruntime").__version__)
    return None


def open_onnx(
    path: Path, settings: Mapping[str, Any], threads: int | None, library: str | None = None
) -> OnnxSession:
    """`settings` may have `providers` and their options, `optimize`, and which `inputs` to feed."""
    import onnxruntime

    disable_telemetry()  # some Windows builds ignore the variable
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # what matters is raised
    options.intra_op_num_threads = threads or 0
    if settings.get("optimize") is False:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
    if os.environ.get("OMP_WAIT_POLICY", "").upper() == "PASSIVE":  # idle threads must not spin
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if settings.get("exact_activations"):  # in the MatMulNBits that it makes of DQ and MatMul
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if library:
        options.register_custom_ops_library(library)
    providers = settings.get("providers") or {CPU: {}}
    _require(providers, onnxruntime.get_available_providers())
    if providers.keys() & {CUDA, "TensorrtExecutionProvider"}:
        onnxruntime.preload_dlls()  # without torch, nothing has loaded pip's CUDA and cuDNN
    try:
        session = onnxruntime.InferenceSession(
            str(path), options, list(providers), list(providers.values()), enable_fallback=0
        )
    except Exception as error:
        if unknown := _UNKNOWN_OPERATOR.search(str(error)):
            raise NotRunnable(
                f"ONNX Runtime has no kernel for the custom operator {unknown[1]}::{unknown[2]}."
            ) from error
        raise
    _require(providers, session.get_providers())  # one that fails to start is left out silently
    return OnnxSession(session, settings.get("inputs"), bool(settings.get("cache_in_place")))


class OnnxSession(BufferSession, CacheSession):
    """`fed` says which of a call's inputs goes to each of the file's, if not all do in order.

    With `in_place`, each input of the file's cache may be one long buffer with its output.
    """

    def __init__(self, session: Any, fed: Sequence[int] | None, in_place: bool = False):
        self._session, self._in_place = session, in_place and session.get_providers() == [CPU]
        names = [item.name for item in session.get_inputs()]
        self._feeds = list(zip(names, range(len(names)) if fed is None else fed, strict=True))
        self._outputs = [item.name for item in session.get_outputs()]

    def __call__(self, inputs: Sequence[Any], keep: int = 0) -> Sequence[Any]:
        if not keep:
            return self._session.run(self._outputs, {name: inputs[i] for name, i in self._feeds})
        binding, returned = self._session.io_binding(), len(self._outputs) - keep
        for name, index in self._feeds:
            if isinstance(inputs[index], Buffer):
                binding.bind_ortvalue_input(name, inputs[index].handle)
            else:
                binding.bind_cpu_input(name, inputs[index])
        for name in self._outputs:
            binding.bind_output(name)
        self._session.run_with_iobinding(binding)
        values = binding.get_outputs()
        kept = [Buffer(value, tuple(value.shape()), value.numpy) for value in values[returned:]]
        return [*(value.numpy().copy() for value in values[:returned]), *kept]

    def with_cache(self, empty: Sequence[np.ndarray], capacity: int) -> Session | None:
        import onnxruntime

        if not self._in_place:
            return None
        binding, count = self._session.io_binding(), len(empty)
        names, returned = [name for name, _ in self._feeds], self._outputs[:-count]
        arrays = [np.zeros((*x.shape[:-2], capacity, x.shape[-1]), x.dtype) for x in empty]
        buffers = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, arrays))
        for name in returned:  # first, as outputs come in the order in which they were bound
            binding.bind_output(name)
        for past, present, buffer in zip(
            names[-count:], self._outputs[-count:], buffers, strict=True
        ):
            binding.bind_ortvalue_input(past, buffer)
            binding.bind_ortvalue_output(present, buffer)

        def run(inputs: Sequence[np.ndarray], alive: object = buffers) -> list[np.ndarray]:
            for name, array in zip(names, inputs, strict=False):
                binding.bind_cpu_input(name, array)
            for name in returned:  # again, as the last call's tensor may have another shape
                binding.bind_output(name)
            self._session.run_with_iobinding(binding)
            values = binding.get_outputs_as_ortvaluevector()  # which wraps only those asked for
            return [values[index].numpy() for index in range(len(returned))]

        return run


def _require(wanted: Mapping[str, Any], present: list[str]) -> None:
    if absent := [name for name in wanted if name not in present]:
        raise NotRunnable(
            f"ONNX Runtime can't use {' or '.join(absent)} here, only {', '.join(present)}. "
            "Uninstall onnxruntime, then install the build that has it (onnxruntime-gpu for CUDA) "
            "and the libraries that it needs."
        )
