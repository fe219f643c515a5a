"""Each backend's settings, and what it says before any slow work."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import mmrewrite
from mmrewrite import runtime
from mmrewrite.backends.converters import call_converter, run_converter


def export(folder, backend, axes=None, **settings):
    cfg = {"backend_config": {"type": backend, **settings}}
    return mmrewrite.export(
        nn.Linear(4, 3), (torch.randn(2, 4),), work_dir=folder, cfg=cfg, dynamic_axes=axes
    )


@pytest.mark.parametrize(
    ("backend", "settings", "message"),
    [
        ("onnxruntime", {"providers": ["CUDAExecutionProvder"]}, "mean 'CUDAExecutionProvider'"),
        ("onnxruntime", {"providers": [3]}, "must list names"),
        ("onnxruntime", {"custom_op_library": "absent.so"}, "not a file"),
        ("openvino", {"device": "a/b"}, "must be CPU"),
        ("executorch", {"xnnpack": "no"}, "True or False"),
        ("aotinductor", {"inductor_configs": {"freezng": True}}, "mean 'freezing'"),
        ("tensorrt", {"max_workspace_size": "1G"}, "number of bytes"),
        ("torchscript", {"precision": "int8"}, "no precision 'int8'"),
    ],
)
def test_a_bad_setting_is_refused(tmp_path, backend, settings, message):
    with pytest.raises(mmrewrite.ConfigError, match=message):
        export(tmp_path, backend, **settings)


def test_executorch_asks_for_a_largest_size(tmp_path):
    pytest.importorskip("executorch")
    with pytest.raises(mmrewrite.ConfigError, match=r"Axis\('batch', max="):
        export(tmp_path, "executorch", [{0: "batch"}])


@pytest.mark.parametrize("backend", ["openvino", "ncnn", "executorch"])
def test_a_missing_backend_gives_the_install_command(tmp_path, monkeypatch, backend):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == backend else find(n))
    with pytest.raises(mmrewrite.ExportError, match=rf'pip install "mmrewrite\[{backend}\]"'):
        export(tmp_path, backend)


@pytest.mark.parametrize("backend", ["torchscript", "ncnn"])
def test_a_torch_without_torchscript_is_named(tmp_path, monkeypatch, backend):
    if backend == "ncnn":
        pytest.importorskip("ncnn")
    monkeypatch.delattr(torch.jit, "trace", raising=False)
    with pytest.raises(mmrewrite.ExportError, match="needs TorchScript, which torch"):
        export(tmp_path, backend)


@pytest.mark.parametrize("load", [mmrewrite.load, runtime.load])
def test_such_a_torch_is_named_for_a_stored_deployment_too(monkeypatch, load):
    monkeypatch.delattr(torch.jit, "load", raising=False)
    with pytest.raises(mmrewrite.ExportError, match=r'needs TorchScript.*pip install "torch<'):
        load(Path(__file__).parents[1] / "released/data/torchscript", trust_code=True)


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(mmrewrite.ExportError, match="no no-such-compiler"):
        export(tmp_path, "aotinductor")


def test_providers_are_recorded_and_their_options_need_trust(tmp_path):
    export(tmp_path, "onnxruntime", providers=[("CPUExecutionProvider", {"use_arena": 0})])
    artifact = json.loads((tmp_path / "manifest.json").read_text())["parts"][0]["artifact"]
    assert artifact["settings"]["providers"] == {"CPUExecutionProvider": {"use_arena": "0"}}
    with pytest.raises(mmrewrite.ExportError, match="trust_code"):
        mmrewrite.load(tmp_path)
    assert mmrewrite.load(tmp_path, trust_code=True)(torch.randn(2, 4)).shape == (2, 3)


def test_a_provider_that_is_absent_is_never_replaced_silently(tmp_path):
    with pytest.warns(UserWarning, match="can't use DmlExecutionProvider"):
        result = export(tmp_path, "onnxruntime", providers="DmlExecutionProvider")
    assert result.report.status == "not run"
    with pytest.raises(mmrewrite.ExportError, match="can't use DmlExecutionProvider"):
        mmrewrite.load(tmp_path)


class Negative(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clamp(max=0), x.clamp(min=0)

    @staticmethod
    def symbolic(g, x):
        return g.op("ai.onnx.contrib::NegPos", x, outputs=2)


def test_a_library_of_custom_operators_is_checked_and_travels(tmp_path):
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    cfg, x = {"backend_config": {"custom_op_library": library}}, torch.randn(2, 3)
    result = mmrewrite.export(lambda x: Negative.apply(x), (x,), work_dir=tmp_path, cfg=cfg)
    assert result.report.status == "passed"
    with pytest.raises(mmrewrite.ExportError, match="trust_code"):
        mmrewrite.load(tmp_path)
    torch.testing.assert_close(mmrewrite.load(tmp_path, trust_code=True)(x), Negative.apply(x))


def test_a_converters_crash_or_exception_is_an_error(tmp_path):
    crash = "import os; print('at layer 3', flush=True); os.kill(os.getpid(), 9)"
    with pytest.raises(mmrewrite.ExportError, match=r"Tool crashed \(Killed.*at layer 3"):
        run_converter("Tool", [sys.executable, "-c", crash], tmp_path)
    with pytest.raises(mmrewrite.ExportError, match="Tool refused the model: Expecting value"):
        call_converter("Tool", json.loads, tmp_path, "?")


def test_openvino_is_imported_without_its_telemetry(tmp_path):
    if importlib.util.find_spec("openvino") is None:
        pytest.skip("openvino is not installed")
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('it was imported')")
    code = (
        f"import sys; sys.path[:] = {[str(tmp_path), *sys.path]!r}\n"
        "from mmrewrite.backends.openvino.backend import OpenVino; OpenVino('openvino').warm_up()\n"
        "assert 'openvino' in sys.modules and 'openvino_telemetry' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
