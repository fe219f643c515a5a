"""`check` accepts a good INT8 or fp16 deployment, and still depends on the user's model."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

from mmrewrite import ConfigError, ExportError, MismatchError, check, export
from mmrewrite.graph import GRAPH_REWRITERS
from mmrewrite.quantization import calibrate, quantize
from mmrewrite.quantization.recipe import replay_recipe, save_recipe
from mmrewrite.quantization.samples import Sample


def small_net(seed=0):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3), nn.Flatten()]
    layers[1].running_var.uniform_(0.5, 2)
    return nn.Sequential(*layers, nn.Linear(64, 6)).eval()


SAMPLES = [(x,) for x in torch.randn(8, 2, 3, 8, 8, generator=torch.Generator().manual_seed(1))]


def int8(data=SAMPLES):
    return {"backend_config": {"precision": "int8"}, "calib_config": {"data": data}}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    export(small_net(), SAMPLES[0], work_dir=folder, cfg=int8(), check=False)
    return folder


@pytest.fixture
def deployed(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "copy")


def test_no_calibration_data_is_needed(exported):
    report = check(small_net(), exported)
    assert (report.status, report.precision) == ("passed", "int8")
    assert check(small_net(), exported, SAMPLES[3], cfg=int8(iter(()))).status == "passed"
    assert check(small_net(), exported / "end2end.onnx", SAMPLES[3]).status == "passed"


def test_the_quantized_model_is_taken_as_it_is(exported, tmp_path):
    quantized = quantize(small_net(), SAMPLES)
    assert check(quantized, exported).status == "passed"
    for path in exported.glob("end2end.onnx*"):
        shutil.copy(path, tmp_path)
    assert check(quantized, tmp_path / "end2end.onnx", SAMPLES[2]).status == "passed"


def test_other_weights_fail(exported):
    one_weight, one_bias = small_net(), small_net()
    row = one_weight[5].weight.data[0]
    row[row.abs().argmax()] *= 30  # the export's range would clip it to what it was
    one_bias[5].bias.data[2] += 0.5
    for model in (small_net(seed=1), one_weight, one_bias):
        with pytest.raises(MismatchError, match="quantized with the export's scales"):
            check(model, exported)
    with pytest.raises(ConfigError, match="model with other layers"):
        check(nn.Sequential(nn.Flatten(), nn.Linear(192, 6)), exported)


class NormAfterRelu(nn.Sequential):
    def forward(self, x):
        conv, norm, relu, second, flatten, linear = self
        return linear(flatten(second(norm(relu(conv(x))))))


def test_folding_does_not_hide_that_the_model_is_another(tmp_path):
    model = small_net()
    model[1].running_mean.fill_(0.5)
    export(model, SAMPLES[0], work_dir=tmp_path, cfg=int8(), check=False)
    with pytest.raises(ConfigError, match="connected in another way"):
        check(NormAfterRelu(*model), tmp_path)


def test_a_changed_file_fails(deployed):
    model = onnx.load(deployed / "end2end.onnx")
    weight = next(t for t in model.graph.initializer if t.data_type == t.INT8 and len(t.dims) == 4)
    weight.raw_data = (-onnx.numpy_helper.to_array(weight)).tobytes()
    onnx.save(model, deployed / "end2end.onnx")
    with pytest.raises(MismatchError):
        check(small_net(), deployed)


def test_a_damaged_recipe_is_named(deployed):
    path = deployed / "quantization.npz"
    for content in (path.read_bytes()[:999], b"", b"text"):
        path.write_bytes(content)
        with pytest.raises(ExportError, match=r"quantization\.npz can't be read"):
            check(small_net(), deployed)


def test_a_work_directory_without_a_recipe_is_calibrated_again(deployed):
    manifest = json.loads((deployed / "manifest.json").read_text())
    manifest["files"].remove("quantization.npz")
    (deployed / "manifest.json").write_text(json.dumps(manifest))
    (deployed / "quantization.npz").unlink()
    with pytest.raises(ConfigError, match="Give the quantized model, or the export's config"):
        check(small_net(), deployed)
    assert check(small_net(), deployed, cfg=int8()).status == "passed"


@pytest.mark.usefixtures("no_rules")
def test_a_failed_export_fails_again_for_its_own_fault(tmp_path):
    @GRAPH_REWRITERS.register_pass("onnx")
    def relu_at_the_end(rewriter, model):
        y = model.graph.outputs[0]
        model.graph.append(node := ir.node("Relu", [y]))
        z = model.graph.outputs[0] = node.outputs[0]
        z.type, z.shape, name, y.name = y.type, y.shape, y.name, "before_relu"
        z.name = name
        return 1

    with pytest.raises(MismatchError) as caught:
        export(small_net(), SAMPLES[0], work_dir=tmp_path, cfg=int8())
    evidence = shutil.move(caught.value.evidence, tmp_path / "evidence")
    with pytest.raises(MismatchError, match="quantized with the export's scales"):
        check(small_net(), evidence)
    assert check(small_net().append(nn.ReLU()), evidence).status == "passed"


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_fp16(backend, tmp_path):
    pytest.importorskip(backend)
    cfg = {"backend_config": {"type": backend, "precision": "fp16"}}
    export(small_net(), SAMPLES[0], work_dir=tmp_path, cfg=cfg, check=False)
    report = check(small_net(), tmp_path)
    assert (report.status, report.precision) == ("passed", "fp16")
    with pytest.raises(MismatchError):
        check(small_net(seed=1), tmp_path)


def assert_replays(model, quantized, x, path):
    before = copy.deepcopy(model.state_dict())
    save_recipe(quantized, path)
    torch.testing.assert_close(
        replay_recipe(model, path, Sample((x,)))(x), quantized(x), atol=1e-6, rtol=0
    )
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("options", [{}, {"symmetric": True}, {"keep_float": ["4.conv1"]}])
def test_a_recipe_repeats_folding_and_balancing(options, residual_net, images, tmp_path):
    quantized, x = quantize(residual_net, images, **options), torch.randn(3, 3, 15, 13)
    assert_replays(residual_net, quantized, x, tmp_path / "recipe.npz")
    with np.load(tmp_path / "recipe.npz") as arrays:
        assert all(array.ndim <= 1 for array in arrays.values())
    calibrate(quantized, [(x * 2,)])
    assert_replays(residual_net, quantized, x, tmp_path / "recipe.npz")


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.again = nn.Linear(32, 32)
        self.bias = self.first.bias

    def forward(self, x):
        return self.first(x) @ self.again(x + self.bias).mT


def test_a_recipe_repeats_every_mode_and_patches(outlier_net, sequences, tmp_path):
    x, path, attends = torch.randn(3, 7, 32), tmp_path / "recipe.npz", Attends().eval()
    assert_replays(outlier_net, quantize(outlier_net, sequences), x, path)
    assert_replays(attends, quantize(attends, sequences, symmetric=True), x, path)


def test_a_format_1_recipe_still_opens(residual_net):
    data = Path(__file__).parent / "data"
    x = torch.linspace(-2, 2, 432).view(1, 3, 12, 12)
    replayed = replay_recipe(residual_net, data / "format_1_recipe.npz", Sample((x,)))
    assert 0 < (replayed(x) - residual_net(x)).norm() < 0.03 * residual_net(x).norm()
