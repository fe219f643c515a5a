"""Quantized models become files that run integer kernels and give the simulation's numbers."""

import json
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch import nn

from mmrewrite import ConfigError, ExportError, MismatchError, export, load
from mmrewrite.graph import GRAPH_REWRITERS
from mmrewrite.onnx.passes.sharing import share_quantizers
from mmrewrite.quantization import QuantLinear, calibrate, quantize


def kernels(folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folder.parent / f"{folder.name}-fused.onnx")
    options.log_severity_level = 3
    onnxruntime.InferenceSession(folder / "end2end.onnx", options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def weights(folder, dtype):
    found = onnx.load(folder / "end2end.onnx").graph.initializer
    arrays = map(onnx.numpy_helper.to_array, found)
    return [array for array in arrays if array.dtype == dtype and np.squeeze(array).ndim > 1]


def difference(folder, model, x):
    expected = model(x).detach()
    return ((torch.as_tensor(load(folder)(x)) - expected).abs().max() / expected.abs().max()).item()


def test_a_residual_network_stays_in_integers(residual_net, images, tmp_path):
    quantized = quantize(residual_net, images)
    export(quantized, images[0], work_dir=tmp_path, dynamic_axes=[{0: "batch"}])
    found = kernels(tmp_path)
    assert (found["QLinearConv"], found["QLinearAdd"], found["QGemm"]) == (6, 2, 1)
    assert (found["QuantizeLinear"], found["DequantizeLinear"]) == (2, 1)
    assert not weights(tmp_path, np.float32)
    assert difference(tmp_path, quantized, torch.randn(5, 3, 12, 12) * 3) < 0.02


def test_precision_int8_on_every_mode_of_a_linear_layer(outlier_net, sequences, tmp_path):
    cfg = {"backend_config": {"precision": "int8"}, "calib_config": {"data": iter(sequences)}}
    export(outlier_net, sequences[0], work_dir=tmp_path, cfg=cfg)
    found = kernels(tmp_path)
    assert found["MatMulIntegerToFloat"] == 3
    assert not found.keys() & {"MatMul", "Gemm", "DequantizeLinear"}
    assert type(outlier_net.plain) is nn.Linear
    assert difference(tmp_path, outlier_net, torch.randn(2, 16, 32)) < 0.08
    assert "sensitivity by layer" in (tmp_path / "report.html").read_text()
    assert "smoothed" in json.dumps(json.loads((tmp_path / "report.json").read_text()))


def test_weights_cannot_saturate_a_kernel_even_after_fine_tuning(tmp_path):
    layer, x = QuantLinear(64, 4).eval(), torch.ones(2, 64)
    calibrate(layer, [(x,)])
    layer.weight.data.fill_(10)
    export(layer, (x,), work_dir=tmp_path)
    assert [array.max() for array in weights(tmp_path, np.int8)] == [63]
    assert difference(tmp_path, layer, x) < 1e-4


def test_symmetric_files_have_no_zero_points(residual_net, images, tmp_path):
    quantized = quantize(residual_net, images, symmetric=True)
    export(quantized, images[0], work_dir=tmp_path)
    graph = ir.load(tmp_path / "end2end.onnx").graph
    zeros = [n.inputs[2].const_value.numpy() for n in graph if n.op_type == "QuantizeLinear"]
    assert len(zeros) == 7
    assert all(zero.dtype == np.int8 and zero == 0 for zero in zeros)


@pytest.mark.parametrize("dynamo", [True, False])
def test_stock_exporters_need_no_context(dynamo, outlier_net, sequences, tmp_path):
    quantized, x = quantize(outlier_net, sequences), torch.randn(2, 16, 32)
    torch.onnx.export(quantized, sequences[0], tmp_path / "m.onnx", dynamo=dynamo, verbose=False)
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (actual,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    np.testing.assert_allclose(actual, quantized(x).detach(), atol=0.02)


@pytest.mark.usefixtures("no_rules")
def test_the_tolerance_still_catches_a_wrong_scale(residual_net, images, tmp_path):
    @GRAPH_REWRITERS.register_pass("onnx")
    def a_tenth_too_large(rewriter, model):
        node = [node for node in model.graph if node.op_type == "DequantizeLinear"][-1]
        scale = ir.node(
            "Constant", [], {"value": ir.tensor(node.inputs[1].const_value.numpy() * 1.1)}
        )
        node.prepend(scale)
        node.replace_input_with(1, scale.outputs[0])
        return 1

    with pytest.raises(MismatchError):
        export(quantize(residual_net, images), images[0], work_dir=tmp_path)


@pytest.mark.parametrize(("zero", "scale", "left"), [(0, 0.1, 2), (9, 0.1, 5), (0, 0.2, 4)])
def test_only_what_changes_nothing_is_dropped(zero, scale, left):
    model = ir.from_onnx_text(f"""
        <ir_version: 9, opset_import: ["": 18]>
        g (float[4] x) => (float[4] y)
        <float s = {{0.1}}, float t = {{{scale}}}, uint8 z = {{{zero}}}> {{
            a = QuantizeLinear(x, s, z)  b = DequantizeLinear(a, s, z)  c = Relu(b)
            d = QuantizeLinear(c, t, z)  y = DequantizeLinear(d, t, z)
        }}""")
    share_quantizers(model)
    assert len(model.graph) == left


def test_fp16_halves_the_weights_and_keeps_float32_at_the_ends(residual_net, images, tmp_path):
    export(
        residual_net, images[0], work_dir=tmp_path, cfg={"backend_config": {"precision": "fp16"}}
    )
    onnx.checker.check_model(tmp_path / "end2end.onnx", full_check=True)
    assert (len(weights(tmp_path, np.float16)), len(weights(tmp_path, np.float32))) == (7, 0)
    assert 0 < difference(tmp_path, residual_net, images[1][0]) < 5e-3


def test_fp16_names_the_layer_that_overflows(tmp_path):
    cfg = {"backend_config": {"common_config": {"fp16_mode": True}}}
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight.data.fill_(6e4)
    with pytest.raises(ExportError, match="fp16: 1 meets the value"):
        export(model, (torch.full((1, 4), 100.0),), work_dir=tmp_path, cfg=cfg)


@pytest.mark.parametrize(
    ("calib", "message"),
    [
        (None, "needs calibration data"),
        ({"create_calib": True, "calib_file": "calib_data.h5"}, "No HDF5 file"),
        ({"data": [], "max_eror": 1}, "Did you mean 'max_error'"),
        ({"data": [], "method": "entropy"}, "no calibration method"),
        ({"data": [], "max_error": "small"}, "max_error"),
        ({"data": []}, "is empty"),
    ],
)
def test_a_calib_config_that_cannot_work(calib, message, tmp_path):
    cfg = {"backend_config": {"precision": "int8"}, "calib_config": calib}
    with pytest.raises(ConfigError, match=message):
        export(nn.Linear(4, 4), (torch.ones(1, 4),), work_dir=tmp_path, cfg=cfg)


def test_a_layer_left_in_float_stays_so_in_the_runtime(residual_net, images, tmp_path):
    quantized = quantize(residual_net, images, keep_float=["4.conv1", "5.conv2"])
    export(quantized, images[0], work_dir=tmp_path, check=False)
    assert kernels(tmp_path)["QLinearConv"] == 4
    assert difference(tmp_path, quantized, images[1][0]) < 0.005
