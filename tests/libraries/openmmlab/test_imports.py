"""OpenMMLab's packages import beside today's libraries, and the repairs leave little behind."""

import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mmrewrite import ConfigError
from mmrewrite.libraries.openmmlab import import_codebase, imports
from mmrewrite.libraries.openmmlab.operators.extension import supply_extension

ROOT = Path(__file__).parents[3]


def needs(name):
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")


@pytest.mark.parametrize("name", ["mmdet", "mmseg", "mmpretrain", "mmpose", "mmocr"])
def test_a_codebase_imports_with_its_models_and_data_sets(name):
    needs(name)
    assert import_codebase(name).__name__ == name
    for part in ("models", "datasets", "apis"):
        importlib.import_module(f"{name}.{part}")
    assert importlib.import_module(f"{name}.registry").MODELS.module_dict
    assert not hasattr(np, "sctypes") or np.__version__ < "2"
    assert import_codebase("mmdet").__version__ == importlib.metadata.version("mmdet")


def test_a_multimodal_model_says_what_it_needs():
    needs("mmpretrain")
    needs("transformers")
    import_codebase("mmpretrain")
    with pytest.raises(ImportError, match="older transformers"):
        importlib.import_module("mmpretrain.registry").MODELS.build({"type": "Blip2VQA"})


def test_a_build_of_the_extension_is_left_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "mmcv._ext", np)
    supply_extension()
    assert sys.modules["mmcv._ext"] is np


def test_a_missing_codebase_gets_the_command_that_ci_runs(monkeypatch):
    monkeypatch.setitem(sys.modules, "mmseg", None)
    with pytest.raises(ConfigError, match=r"needs mmseg.*\[openmmlab\]"):
        import_codebase("mmseg")
    assert f"MMPOSE := {imports._INSTALL.split()[-1]}\n" in (ROOT / "Makefile").read_text()


@pytest.mark.slow
def test_custom_imports_are_repaired_in_a_fresh_process(tmp_path):
    needs("mmdet")
    (tmp_path / "own_layers.py").write_text("from mmdet.models import ResNet")
    (tmp_path / "model.py").write_text(
        "_base_ = 'mmdet::retinanet/retinanet_r18_fpn_1x_coco.py'\n"
        "custom_imports = dict(imports=['own_layers'])"
    )
    code = (
        "import sys; from mmrewrite.deploy.sources import load_model\n"
        "print(type(load_model('mmengine:' + sys.argv[1]).module).__name__)"
    )
    command = [sys.executable, "-c", code, tmp_path / "model.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.split()[-1:] == ["RetinaNet"], done.stderr
