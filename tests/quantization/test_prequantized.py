"""Models that `torch.ao` or torchao has quantized: their numbers, their weights and the check."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.ao.quantization as ao
import torch.nn.functional as F
from torch import nn
from torch.ao.quantization import quantize_fx

import mmrewrite
from mmrewrite import ExportError, MismatchError
from mmrewrite.onnx.graphs import add_initializer, find_nodes, insert, tidy
from mmrewrite.testing import isolated_rules

pytestmark = pytest.mark.filterwarnings("ignore")
slow = pytest.mark.slow
IMAGES = [(2, 3, 8, 8), (3, 3, 12, 8), (1, 3, 8, 16)]
IMAGE_AXES = [{0: "batch", 2: mmrewrite.Axis("height", min=8), 3: mmrewrite.Axis("width", min=8)}]
INT8 = {"backend_config": {"type": "onnxruntime", "precision": "int8"}}
SEQUENCES = [(2, 5, 16), (3, 9, 16), (1, 2, 16)]
SEQUENCE_AXES = [{0: "batch", 1: "time"}]


def matrices(result):
    """The dtypes of the stored weights."""
    stored = onnx.load(result.work_dir / "end2end.onnx").graph.initializer
    arrays = map(onnx.numpy_helper.to_array, stored)
    return {array.dtype.name for array in arrays if np.squeeze(array).ndim > 1 and array.size > 16}


@pytest.fixture
def agrees(deploy):
    """Export, and hold the file to the model's numbers at other sizes, and to integer weights."""

    def run(model, inputs, axes, check=False, stored=("int8", "uint8"), **options):
        inputs = [torch.randn(x) if isinstance(x, tuple) else x for x in inputs]
        result = deploy(model, inputs[0], dynamic_axes=axes, check=check, **options)
        runner = mmrewrite.load(result.work_dir)
        for x in inputs:
            with torch.no_grad():
                torch.testing.assert_close(runner(x), model(x), rtol=1e-4, atol=1e-4)
        if "backend" not in options:
            assert matrices(result) and matrices(result) <= set(stored)
        return result

    return run


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)).eval()


@pytest.mark.parametrize(
    "qconfig",
    [ao.default_dynamic_qconfig, pytest.param(ao.per_channel_dynamic_qconfig, marks=slow)],
)
def test_dynamic_linear(agrees, qconfig):
    inputs = [*SEQUENCES, torch.zeros(1, 2, 16), torch.rand(2, 2, 16) / 1e4, -torch.rand(2, 2, 16)]
    agrees(ao.quantize_dynamic(mlp(), {nn.Linear: qconfig}), inputs, SEQUENCE_AXES)


class Recurrent(nn.Module):
    def __init__(self, kind, packs=False, **options):
        super().__init__()
        self.layer, self.packs = kind(16, 6, batch_first=True, **options), packs

    def forward(self, x):
        if not self.packs:
            return self.layer(x)
        lengths = (x.shape[1] - 2 * torch.arange(x.shape[0])).clamp(min=1)
        y, state = self.layer(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))
        return nn.utils.rnn.pad_packed_sequence(y)[0], state


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"bidirectional": True}),
        pytest.param(nn.GRU, {"num_layers": 2}, marks=slow),
        pytest.param(nn.GRU, {"packs": True, "bidirectional": True}, marks=slow),
    ],
)
def test_dynamic_recurrent_layers(agrees, kind, options):
    model = ao.quantize_dynamic(Recurrent(kind, **options).eval())
    agrees(model, SEQUENCES, SEQUENCE_AXES, check="num_layers" in options)


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.rnn = nn.LSTMCell(16, 6), nn.GRUCell(6, 6), nn.RNNCell(6, 6)

    def forward(self, x):
        h, c = self.lstm(x[:, 0], self.lstm(x[:, 1]))
        return self.rnn(self.gru(h, c), c)


@slow
def test_dynamic_cells(agrees):
    agrees(ao.quantize_dynamic(Cells().eval()), SEQUENCES, SEQUENCE_AXES)


@slow
def test_float16_weights(agrees):
    model = ao.quantize_dynamic(nn.Sequential(mlp()[0], nn.GRU(32, 4)).eval(), dtype=torch.float16)
    agrees(model, SEQUENCES, SEQUENCE_AXES, stored=("float16", "float32"))


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.small = nn.Embedding(20, 8), nn.Embedding(20, 8)
        self.bag = nn.EmbeddingBag(20, 8, mode="sum", include_last_offset=True)

    def forward(self, ids):
        offsets = torch.arange(ids.shape[0] + 1) * ids.shape[1]
        return self.words(ids) + self.small(ids), self.bag(ids.flatten(), offsets)


def test_embeddings(agrees):
    qconfigs = dict.fromkeys(("words", "bag"), ao.float_qparams_weight_only_qconfig)
    model = ao.quantize_dynamic(Embeddings().eval(), qconfigs)
    model.small = torch.ao.nn.quantized.Embedding(20, 8, dtype=torch.quint4x2)
    grids = torch.rand(20) + 0.1, torch.full((20,), 7.5)
    model.small.set_weight(
        torch.quantize_per_channel(torch.randn(20, 8), *grids, 0, torch.quint4x2)
    )
    agrees(model, [torch.randint(20, shape[:2]) for shape in SEQUENCES], SEQUENCE_AXES)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = ao.QuantStub(), ao.DeQuantStub()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.add, self.cat = nn.quantized.FloatFunctional(), nn.quantized.FloatFunctional()
        self.pool, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(16, 5)

    def forward(self, x):
        x = F.max_pool2d(self.stem(self.quant(x)), 2)
        x = self.cat.cat([self.add.add_relu(x, self.depthwise(x)), x], 1)
        return self.dequant(x), self.dequant(self.head(torch.flatten(self.pool(x), 1)))


def calibrated(model, shape=(8, 3, 8, 8)):
    model(torch.randn(shape))
    return model


def static(model, engine="x86", fuse=("stem.0", "stem.1", "stem.2")):
    model = ao.fuse_modules(model.eval(), list(fuse)) if fuse else model.eval()
    model.qconfig = ao.get_default_qconfig(engine)
    return ao.convert(calibrated(ao.prepare(model)))


def trained(version=1, engine="x86"):
    model = ao.fuse_modules_qat(Residual().train(), ["stem.0", "stem.1", "stem.2"])
    model.qconfig = ao.get_default_qat_qconfig(engine, version)
    return calibrated(ao.prepare_qat(model)).apply(ao.disable_observer).eval()


def reloaded(model):
    file = io.BytesIO()
    torch.jit.save(model, file)
    file.seek(0)
    return torch.jit.load(file)


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: model,
        pytest.param(lambda model: reloaded(torch.jit.script(model)), marks=slow),
        pytest.param(
            lambda m: torch.jit.freeze(torch.jit.trace(m, torch.ones(IMAGES[0]))), marks=slow
        ),
    ],
    ids=["eager", "scripted", "frozen"],
)
def test_static(agrees, convert):
    agrees(convert(static(Residual())), IMAGES, IMAGE_AXES)


@slow
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2"])
def test_torchvision_passes_the_check(deploy, name):
    model = getattr(pytest.importorskip("torchvision.models.quantization"), name)(num_classes=10)
    for module in model.modules():
        module.momentum = 1.0  # so that one batch gives each batch norm its statistics
    calibrated(model, (4, 3, 64, 64)).eval().fuse_model()
    model.qconfig = ao.get_default_qconfig("x86")
    model = ao.convert(calibrated(ao.prepare(model), (4, 3, 64, 64)))
    assert matrices(deploy(model, torch.randn(1, 3, 64, 64))) == {"int8"}


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up = nn.Conv2d(3, 4, 3, padding=1), nn.ConvTranspose2d(4, 4, 2, 2)
        self.norm, self.line = nn.BatchNorm2d(4), nn.Conv1d(4, 6, 3, stride=2)
        self.last, self.weight = nn.LayerNorm(6), nn.Parameter(torch.randn(3, 6))

    def forward(self, x):
        x = F.hardswish(self.conv(x))
        x = x * F.hardsigmoid(x.mean((2, 3), keepdim=True)) + torch.sigmoid(x)
        x = self.norm(F.leaky_relu(self.up(x), 0.1)) + F.interpolate(x, scale_factor=2.0)
        x = self.line(F.relu6(F.avg_pool2d(x * 0.5 + 1.0, 2)).flatten(2)).transpose(1, 2)
        return F.linear(F.elu(self.last(torch.tanh(x))), self.weight)


@slow
def test_fx(agrees):
    mapping = ao.get_default_qconfig_mapping("x86")
    prepared = quantize_fx.prepare_fx(Functional().eval(), mapping, (torch.randn(IMAGES[0]),))
    agrees(quantize_fx.convert_fx(calibrated(prepared)), IMAGES, IMAGE_AXES)


@pytest.mark.parametrize(
    ("version", "engine"), [(1, "x86"), pytest.param(0, "qnnpack", marks=slow)]
)
def test_quantization_aware_training(agrees, version, engine):
    agrees(trained(version, engine), IMAGES, IMAGE_AXES)


@slow
@pytest.mark.parametrize("version", [0, 1])
def test_scripted_fake_quantizers(agrees, version):
    model = nn.Sequential(nn.Linear(16, 8), nn.Sigmoid())
    mapping = ao.get_default_qat_qconfig_mapping("x86", version)
    model = quantize_fx.prepare_qat_fx(model, mapping, (torch.randn(2, 16),))
    model = calibrated(model, (8, 16)).apply(ao.disable_observer).eval()
    agrees(torch.jit.script(model), SEQUENCES, SEQUENCE_AXES)


@slow
def test_an_observer_that_is_still_on_is_refused(deploy):
    with pytest.raises(ExportError, match="disable_observer"):
        deploy(trained().apply(ao.enable_observer), torch.randn(IMAGES[0]))


@pytest.mark.parametrize("is_dynamic", [False, pytest.param(True, marks=slow)])
def test_pt2e(agrees, is_dynamic):
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5)).eval()
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    graph = torch.export.export(model, (torch.randn(IMAGES[0]),), dynamic_shapes=shapes).module()
    config = x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic)
    prepared = pt2e.prepare_pt2e(graph, x86.X86InductorQuantizer().set_global(config))
    model = pt2e.convert_pt2e(calibrated(prepared))
    stored = ("int8", "float32") if is_dynamic else ("int8",)  # its convolution stays in float
    agrees(model, [IMAGES[0], (5, 3, 8, 8)], [{0: "batch"}], stored=stored)


@pytest.mark.parametrize(
    "name",
    [
        "Int8WeightOnlyConfig",
        "Int8DynamicActivationInt8WeightConfig",
        pytest.param("IntxWeightOnlyConfig", marks=slow),
        pytest.param("Int8DynamicActivationIntxWeightConfig", marks=slow),
    ],
)
def test_torchao(agrees, name):
    torchao = pytest.importorskip("torchao.quantization")
    options = {"weight_dtype": torch.int4} if "Intx" in name else {}
    if name == "Int8DynamicActivationIntxWeightConfig":
        options["weight_granularity"] = torchao.PerAxis(0)
    model = mlp()
    torchao.quantize_(model, getattr(torchao, name)(**options))
    agrees(model, SEQUENCES[:1], None, check=name == "Int8WeightOnlyConfig")


@slow
def test_torchao_int4(agrees):
    torchao = pytest.importorskip("torchao.quantization")
    workflow = pytest.importorskip("torchao.prototype.quantization.int4.inference_workflow")
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16)).eval()
    torchao.quantize_(model, workflow.PrototypeInt4WeightOnlyConfig(group_size=32))
    result = agrees(model, [(2, 64), (3, 64)], [{0: "batch"}], stored=("int8", "float32"))
    stored = onnx.load(result.work_dir / "end2end.onnx").graph.initializer
    assert [each.data_type for each in stored if np.prod(each.dims) > 128] == [
        onnx.TensorProto.INT8
    ] * 2


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.layer, self.dequant = ao.QuantStub(), nn.Linear(8, 8), ao.DeQuantStub()

    def forward(self, x):
        y = self.quant(x)
        if x.mean() > -1:
            y = self.layer(y)
        return self.dequant(y)


@slow
def test_a_branch_between_quantized_layers(agrees):
    agrees(static(Branching(), fuse=()), [(2, 8), torch.randn(2, 8) - 2], None)


def test_a_quantized_result_is_refused(deploy):
    model = static(nn.Sequential(ao.QuantStub(), nn.Linear(8, 8)), fuse=())
    with pytest.raises(ExportError, match="DeQuantStub"):
        deploy(model, torch.randn(2, 8), check=False)


def test_a_dynamic_layer_at_an_old_opset(deploy):
    cfg = {"onnx_config": {"opset_version": 17}}
    report = deploy(ao.quantize_dynamic(mlp()), torch.randn(2, 16), cfg=cfg).report
    assert (report.status, report.parts[0].opset) == ("passed", 17)


def test_a_float_model_that_is_ready_for_torch_ao_is_still_calibrated(deploy):
    with pytest.raises(mmrewrite.ConfigError, match="needs calibration data"):
        deploy(Residual().eval(), torch.randn(IMAGES[0]), cfg=INT8)


def test_a_tensor_that_the_model_quantizes_itself(deploy):
    def model(x):
        return torch.quantize_per_tensor(x, 0.1, 10, torch.qint8).relu_()[:, 1:].dequantize()

    x = torch.randn(4, 6) * 9
    assert torch.equal(mmrewrite.load(deploy(model, x / 2, check=False).work_dir)(x), model(x))


KINDS = {
    "dynamic": lambda: (ao.quantize_dynamic(mlp()), (8, 64, 16)),
    "static": lambda: (static(Residual()), (4, 3, 32, 32)),
    "trained": lambda: (trained(), (4, 3, 32, 32)),
}
CHECKED = [pytest.param(kind, marks=[] if kind == "static" else slow) for kind in KINDS]


@pytest.fixture
def extra_rules():
    with isolated_rules(keep="mmrewrite"):
        yield


def with_scales(factor):
    """Declare a rule that multiplies the scale of the first QuantizeLinear."""

    @mmrewrite.GRAPH_REWRITERS.register_pass("onnx", order=205)
    def other_scale(rewriter, model):
        node = find_nodes(model, "QuantizeLinear")[0]
        factors = add_initializer(model, "factor", np.float32(factor))
        node.replace_input_with(1, insert(node, "Mul", node.inputs[1], factors))
        tidy(model)
        return 1


@pytest.mark.parametrize("kind", CHECKED)
def test_the_check_passes_values_that_round_the_other_way(deploy, extra_rules, kind):
    """A scale that is off by rounding alone sends a few values of many to the next step."""
    model, shape = KINDS[kind]()
    with_scales(1 + 2e-6)
    inputs = torch.randn(8, *shape)
    result = deploy(model, inputs[0], check_inputs=[(x,) for x in inputs[1:]])
    runner = mmrewrite.load(result.work_dir)
    with torch.no_grad():
        pairs = [pair for x in inputs for pair in zip(runner(x), model(x), strict=True)]
    assert any((got - want).abs().max() > 1e-3 * want.abs().max() for got, want in pairs)


@pytest.mark.parametrize("kind", CHECKED)
def test_the_check_refuses_a_scale_that_is_one_percent_off(deploy, extra_rules, kind):
    model, shape = KINDS[kind]()
    with_scales(1.01)
    with pytest.raises(MismatchError):
        deploy(model, torch.randn(shape))


@slow
def test_precision_int8_gives_integer_kernels(deploy, tmp_path):
    model, shape = KINDS["static"]()
    x = torch.randn(shape)
    result = deploy(model, x, cfg=INT8)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(result.work_dir / "end2end.onnx", options)
    kernels = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert kernels.count("QLinearConv") == 2
    mmrewrite.check(model, result.work_dir, (x,))
