"""What the config says of an ONNX file's outputs, and of where its weights go."""

import onnx
import pytest
import torch
from torch import nn

import mmrewrite
from mmrewrite.backends import onnx_files
from mmrewrite.cli.main import main

IMAGE = {0: "batch", 2: "height", 3: "width"}
TASK = {"type": "mmdet", "task": "ObjectDetection"}


def axes_of(result):
    outputs = onnx.load(result.files[0]).graph.output
    shapes = {value.name: value.type.tensor_type.shape.dim for value in outputs}
    return {name: [n.dim_param or n.dim_value for n in dims] for name, dims in shapes.items()}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_output_axes_get_their_names_though_an_input_has_other_sizes_by_them(deploy, precision):
    class Net(nn.Conv2d):
        def forward(self, x):
            small = super().forward(x)
            return small, x[x > 0.5], (x.sin() + small.cos().mean()).exp()

    axes = {"x": IMAGE, "masks": IMAGE, "kept": {0: "num_dets"}, "full": {7: "none"}}
    names = {"output_names": ["masks", "kept", "full"], "dynamic_axes": axes, "opset_version": 11}
    cfg = {"onnx_config": names, "backend_config": {"precision": precision}}
    result = deploy(model := Net(3, 3, 1, 2), torch.rand(2, 3, 8, 6), cfg=cfg)
    image = ["batch", 3, "height", "width"]
    assert axes_of(result) == {"masks": image, "kept": ["num_dets"], "full": image}
    assert result.report.parts[0].signature.outputs[0].shape == ("batch", 3, None, None)
    (notes,) = (s.text for s in result.report.sections if s.title == "Names of output axes")
    assert [note[:15] for note in notes] == [
        "Axis 2 of masks",
        "Axis 3 of masks",
        "The axes of ful",
    ]
    x = torch.rand(3, 3, 11, 14)
    torch.testing.assert_close(mmrewrite.load(result.work_dir)(x), model(x), atol=0.01, rtol=0.01)


def test_raw_outputs_drop_the_names_that_do_not_fit(deploy):
    axes = {"x": {0: "batch"}, "dets": {0: "batch", 1: "num_dets"}}
    cfg = {
        "onnx_config": {"output_names": ["dets", "labels"], "dynamic_axes": axes},
        "codebase_config": {**TASK, "raw_outputs": True},
    }
    result = deploy(lambda x: (x + 1, x + 2, x + 3), torch.ones(2), cfg=cfg, check=False)
    assert axes_of(result) == {f"output.{n}": ["batch"] for n in range(3)}
    assert "output_names (dets, labels)" in result.report.notes[0]
    cfg["codebase_config"]["raw_outputs"] = "false"
    with pytest.raises(mmrewrite.ConfigError, match="raw_outputs"):
        deploy(nn.ReLU(), torch.ones(2), cfg=cfg)


@pytest.mark.parametrize(
    ("cfg", "limit", "count", "is_noted"),
    [
        ({}, 2**20, 2, False),
        ({"codebase_config": TASK}, 2**20, 1, False),
        ({"codebase_config": TASK, "onnx_config": {"single_file": False}}, 2**20, 2, False),
        ({"onnx_config": {"single_file": True}}, 2**11, 2, True),
    ],
)
def test_a_single_file_holds_weights_that_fit(deploy, monkeypatch, cfg, limit, count, is_noted):
    monkeypatch.setattr(onnx_files, "INLINE_BYTES", 2**10)
    monkeypatch.setattr(onnx_files, "SINGLE_FILE_BYTES", limit)
    result = deploy(model := nn.Linear(32, 32), x := torch.rand(2, 32), cfg=cfg, check=False)
    assert len(list(result.work_dir.glob("end2end.*"))) == count
    assert any("at most 2 GB" in note for note in result.report.notes) == is_noted
    torch.testing.assert_close(mmrewrite.load(result.work_dir)(x), model(x))


def test_the_flag_for_a_single_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "INLINE_BYTES", 2**10)
    (tmp_path / "wide.py").write_text("import torch\ndef net(): return torch.nn.Linear(32, 32)")
    model = ["--model", f"{tmp_path}/wide.py:net", "--input", "2x32", "--no-check"]
    options = ["--work-dir", str(tmp_path / "out"), "--single-file"]
    assert main(["deploy", "onnxruntime", *model, *options]) == 0
    assert [path.name for path in tmp_path.glob("out/end2end.*")] == ["end2end.onnx"]
