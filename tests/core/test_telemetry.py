"""Stand-ins take the libraries' place, so that a fault here sends nothing."""

import os
import subprocess
import sys
from types import ModuleType
from unittest import mock

import pytest

from mmrewrite.core.telemetry import disable_telemetry

VARIABLES = ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "DISABLE_SAFETENSORS_CONVERSION")
RUNTIME = f"import os; print(*(os.environ.get(name) for name in {VARIABLES}))"


@pytest.mark.parametrize(
    "route",
    [
        "import mmrewrite, onnxruntime",
        "from mmrewrite.backends.onnxruntime.backend import OnnxRuntime; OnnxRuntime('').warm_up()",
        "import mmrewrite, subprocess; subprocess.run([sys.executable, '-m', 'onnxruntime'])",
    ],
)
def test_the_variables_are_set_before_the_runtime_starts(tmp_path, route):
    (tmp_path / "onnxruntime.py").write_text(RUNTIME)
    env = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    code = f"import sys; sys.path[:] = {[str(tmp_path), *sys.path]!r}\n{route}"
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, cwd=tmp_path)
    assert printed.split() == [b"1"] * 3


@pytest.mark.parametrize(("given", "is_off"), [("", True), ("true", True), ("0", False)])
def test_libraries_that_were_imported_first_are_told_unless_the_user_opts_in(given, is_off):
    runtime, hub = mock.Mock(), ModuleType("constants")
    hub.HF_HUB_DISABLE_TELEMETRY = False
    with (
        mock.patch.dict(sys.modules, {"onnxruntime": runtime, "huggingface_hub.constants": hub}),
        mock.patch.dict(os.environ, dict.fromkeys(VARIABLES, given)),
    ):
        disable_telemetry()
        assert {os.environ[name] for name in VARIABLES} == {given or "1"}
    assert runtime.disable_telemetry_events.called == hub.HF_HUB_DISABLE_TELEMETRY == is_off


@pytest.mark.parametrize("opts_in", [False, True])
def test_ultralytics_is_told_if_it_was_imported_first(opts_in):
    names = ["ultralytics", *(f"ultralytics.utils{x}" for x in ("", ".checks", ".events"))]
    modules = {name: ModuleType(name) for name in names}
    _, utils, checks, events = modules.values()
    utils.ONLINE, checks.AUTOINSTALL, events.events = True, True, mock.Mock(enabled=True)
    given = {"YOLO_OFFLINE": "0" * opts_in, "YOLO_AUTOINSTALL": "1" * opts_in}
    with mock.patch.dict(sys.modules, modules), mock.patch.dict(os.environ, given):
        disable_telemetry()
        assert [os.environ[name] for name in given] == (["0", "1"] if opts_in else ["1", "0"])
    assert utils.ONLINE == checks.AUTOINSTALL == events.events.enabled == opts_in
