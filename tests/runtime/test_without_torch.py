"""`make test-all` names an environment with the runtime alone. Otherwise, imports are blocked."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import mmrewrite

BARE_PYTHON = os.environ.get("RUNTIME_PYTHON")
ABSENT = ["torch", "torchvision", "onnx", "onnx_ir", "onnxscript", "mmengine", "pydantic", "pnnx"]
PRELUDE = (
    f"import importlib.util; assert not any(map(importlib.util.find_spec, {ABSENT}))"
    if BARE_PYTHON
    else f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
)
RUN = """
import numpy as np
from mmrewrite import ExportError
from mmrewrite.runtime import load

runner, x = load("out", threads=1), np.load("x.npy")
np.save("y.npy", runner(x))
for bad, said in ((x[:, :, :3], "height=3"), (x + 2, "value range"), (x.astype("d"), "float32")):
    try:
        runner(bad)
    except ExportError as error:
        assert said in str(error), error
    else:
        raise SystemExit(f"accepted a call with {said}")
"""


def run(script, folder):
    command = [str(Path(BARE_PYTHON).absolute()), "-I"] if BARE_PYTHON else [sys.executable]
    command += ["-c", f"{PRELUDE}\n{script}"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "ncnn"])
def test_it_gives_the_models_results_and_enforces_the_ranges(deploy, tmp_path, backend):
    if importlib.util.find_spec(backend) is None:
        pytest.skip(f"{backend} is not installed")
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), torch.rand(1, 3, 11, 8)
    axes, ranges = [{2: mmrewrite.Axis("height", min=4)}], {"input": (0, 1)}
    options = {"dynamic_axes": axes, "value_ranges": ranges, "check": False}
    deploy(model, torch.rand(1, 3, 8, 8), backend=backend, **options)
    np.save(tmp_path / "x.npy", x.numpy())
    done = run(RUN, tmp_path)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), model(x).detach(), atol=1e-5)


def test_litert_gives_the_models_results(deploy, tmp_path):
    if importlib.util.find_spec("litert_torch") is None:
        pytest.skip("litert-torch is not installed")
    model, ids = nn.Embedding(9, 4), torch.tensor([[8, 0, 3]])
    deploy(model, torch.tensor([[1, 2, 3]]), backend="litert", check=False)
    script = "import numpy as np; from mmrewrite.runtime import load\n"
    done = run(f"{script}np.save('y.npy', load('out')(np.array({ids.tolist()})))", tmp_path)
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), model(ids).detach())


def test_what_needs_torch_says_what_to_install(deploy, tmp_path):
    deploy(nn.ReLU(), torch.rand(2), backend="torchscript", check=False)
    for script in (
        "import mmrewrite; mmrewrite.load('out')",
        "from mmrewrite.runtime import load; load('out', trust_code=True)",
    ):
        last = run(script, tmp_path).stderr.splitlines()[-1]
        assert "torch" in last and "pip install" in last


def test_tasks_and_their_decoders_are_imported_only_on_use(tmp_path):
    script = """
import sys
import mmrewrite.runtime
assert "mmrewrite.runtime.tasks" not in sys.modules
sys.modules["PIL"] = None
from mmrewrite.runtime.tasks.images import read_image
open("photo.jpg", "w").close()
read_image("photo.jpg")
"""
    assert "pip install 'mmrewrite-runtime[image]'" in run(script, tmp_path).stderr
