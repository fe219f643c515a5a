"""A mock takes the place of onnxruntime-gpu: this shows what is asked of it, not that it runs."""

import sys
from importlib import metadata
from unittest import mock

import pytest

from mmrewrite.core.conditions import installed_version
from mmrewrite.runtime.sessions.onnxruntime import CPU, CUDA, open_onnx, options_may_run_code


@pytest.mark.parametrize("provider", [CPU, CUDA])
def test_cuda_libraries_are_loaded_before_a_session_that_needs_them(monkeypatch, provider):
    runtime = mock.MagicMock()
    runtime.get_available_providers.return_value = [CUDA, CPU]
    runtime.InferenceSession.return_value.get_providers.return_value = [provider]
    monkeypatch.setitem(sys.modules, "onnxruntime", runtime)
    open_onnx("model.onnx", {"providers": {provider: {}}}, None)
    calls = [name for name, *_ in runtime.mock_calls]
    assert ("preload_dlls" in calls[: calls.index("InferenceSession")]) == (provider == CUDA)


@pytest.mark.parametrize(
    ("providers", "may"),
    [
        ({CUDA: {"use_tf32": "0", "device_id": "1"}, CPU: {}}, False),
        ({CUDA: {"use_tf32": "0", "gpu_external_alloc": "4096"}}, True),
        ({"TensorrtExecutionProvider": {"trt_extra_plugin_lib_paths": "a.so"}}, True),
        ({CUDA: ["use_tf32"]}, True),
        ([CUDA], True),
    ],
)
def test_only_plain_options_need_no_trust(providers, may):
    assert options_may_run_code(providers) == may


def test_a_gpu_build_gives_its_library_a_version(monkeypatch):
    monkeypatch.setattr(
        metadata, "version", mock.Mock(side_effect=[metadata.PackageNotFoundError, "1.30.0"])
    )
    assert installed_version.__wrapped__("onnxruntime") == "1.30.0"
    metadata.version.assert_called_with("onnxruntime-gpu")
