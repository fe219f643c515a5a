"""mmdeploy's configs and its four-argument command, on models from mmengine's registry."""

import subprocess
import sys

import onnx
import pytest
import torch
from PIL import Image

import mmrewrite
from mmrewrite.cli.main import main
from mmrewrite.deploy.sources import load_model, read_inputs
from mmrewrite.testing import isolated_rules

FILES = {
    "base.py": """
onnx_config = dict(
    type='onnx', export_params=True, keep_initializers_as_inputs=False, opset_version=11,
    save_file='end2end.onnx', input_names=['input'], output_names=['output'], input_shape=None)
codebase_config = dict(type='mmpretrain', task='Classification')
""",
    "deploy.py": """
_base_ = ['./base.py']
backend_config = dict(type='onnxruntime', use_vulkan=False)
onnx_config = dict(dynamic_axes={
    'input': {0: 'batch', 2: 'height', 3: 'width'}, 'output': {0: 'batch'}})
""",
    "with_rules.py": "_base_ = 'deploy.py'\ncodebase_config = dict(module=['toy_rules'])",
    "toy_rules.py": """
from mmrewrite.compat import FUNCTION_REWRITER, is_dynamic_batch

@FUNCTION_REWRITER.register_rewriter('toy_models.Toy.forward', changes_results=True)
def toy__forward(self, inputs):
    ctx = FUNCTION_REWRITER.get_context()
    assert is_dynamic_batch(ctx.cfg) and ctx.cfg.codebase_config.task == 'Classification'
    return ctx.origin_func(self, inputs).softmax(1)
""",
    "toy_models.py": """
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import nn

@MODELS.register_module(force=True)
class Toy(BaseModel):
    def __init__(self, classes, data_preprocessor=None):
        super().__init__(data_preprocessor)
        self.conv = nn.Conv2d(3, classes, 1)

    def forward(self, inputs, data_samples=None, mode='tensor'):
        return self.conv(inputs).mean((2, 3))
""",
    "toy.py": """
custom_imports = dict(imports=['toy_models'])
model = dict(type='Toy', classes=4)
data_preprocessor = dict(
    type='ImgDataPreprocessor', mean=[10, 20, 30], std=[2, 2, 2], bgr_to_rgb=True)
""",
    "classifier.py": """
default_scope = 'mmpretrain'
model = dict(
    type='ImageClassifier',
    backbone=dict(type='ResNet', depth=18, base_channels=8, stem_channels=8),
    neck=dict(type='GlobalAveragePooling'),
    head=dict(type='LinearClsHead', num_classes=5, in_channels=64))
data_preprocessor = dict(mean=[10, 20, 30], std=[2, 2, 2], to_rgb=True)
test_dataloader = dict(dataset=dict(pipeline=[
    dict(type='LoadImageFromFile'), dict(type='ResizeEdge', scale=40, edge='short'),
    dict(type='CenterCrop', crop_size=32), dict(type='PackInputs')]))
""",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    Image.new("RGB", (12, 8), (12, 24, 36)).save(tmp_path / "a.png")
    monkeypatch.chdir(tmp_path)
    with isolated_rules(keep="mmrewrite"):
        yield
    for name in ("toy_models", "toy_rules"):
        sys.modules.pop(name, None)


def deploy(config, model_config, size):
    model = load_model(model_config)
    normalised = torch.tensor([1.0, 2, 3]).view(1, 3, 1, 1).expand(1, 3, *size)
    torch.testing.assert_close(read_inputs(model, ["a.png"]).args[0], normalised)
    for weight in model.module.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    torch.save({"meta": {"epoch": 1}, "state_dict": model.module.state_dict()}, "w.pth")
    options = ("--work-dir", "out", "--device", "cpu", "--dump-info")
    assert main(["deploy", config, model_config, "w.pth", "a.png", *options]) == 0
    return model.module


def test_a_base_model_with_an_mmdeploy_config_and_rule(capsys):
    model = deploy("with_rules.py", "toy.py", (8, 12))
    notes = capsys.readouterr().err
    assert "use_vulkan" in notes and "--dump-info" in notes
    graph = onnx.load("out/end2end.onnx").graph
    assert (graph.input[0].name, graph.output[0].name) == ("input", "output")
    x = torch.rand(3, 3, 5, 7)
    torch.testing.assert_close(mmrewrite.load("out")(x), model(x).softmax(1))


def test_a_tasks_output_names_are_not_given_to_raw_outputs(tmp_path):
    def head(x):
        return [x + 1, x + 2], [x * 2, x * 3]

    def export(names, **cfg):
        cfg["onnx_config"] = {"output_names": names}
        return mmrewrite.export(head, (torch.ones(2),), work_dir="out", cfg=cfg, check=False)

    task = {"type": "mmdet", "task": "ObjectDetection"}
    with pytest.raises(mmrewrite.ConfigError, match=r"4 outputs.*ObjectDetection: dets, labels"):
        export(["dets", "labels"], codebase_config=task)
    assert not (tmp_path / "out").exists()
    export(["scores0", "scores1", "boxes0", "boxes1"], codebase_config=task)
    export(["first"])  # without a task, the others keep their own names
    assert len(onnx.load("out/end2end.onnx").graph.output) == 4


@pytest.mark.slow
def test_an_mmpretrain_classifier(tmp_path, monkeypatch):
    """It is installed on the side, as model-index ships a top-level package called `tests`."""
    packages = ["mmpretrain==1.2.0", "mmcv-lite==2.2.0", "einops", "mat4py", "importlib-metadata"]
    packages += ["zipp", "model-index", "markdown", "ordered-set"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", tmp_path / "site", *packages], check=True)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site")])
    model = deploy("deploy.py", "classifier.py", (32, 32))
    x = torch.rand(2, 3, 64, 48)
    torch.testing.assert_close(mmrewrite.load("out")(x), model(x).softmax(1), rtol=1e-4, atol=1e-4)
