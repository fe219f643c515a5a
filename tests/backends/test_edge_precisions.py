"""INT8 and fp16 on ExecuTorch and ncnn: the numbers, and the kernels that compute them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mmrewrite
from mmrewrite.quantization import quantize


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.block = Block()
        self.last, self.head = nn.Conv2d(16, 8, 1), nn.Linear(8, 5)

    def forward(self, x):
        return self.head(F.silu(self.last(self.block(self.stem(x)))).mean((2, 3)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 3, padding=1, groups=16)

    def forward(self, x):
        return (self.second(F.relu6(self.first(x))) + x).relu()


class Assorted(nn.Module):
    """Layers with other kernels or none, and operators between two different grids."""

    def __init__(self):
        super().__init__()
        self.grouped = nn.Conv2d(3, 6, 3, padding=1, groups=3, padding_mode="reflect")
        self.same, self.joined = nn.Conv2d(3, 2, 2, padding="same", bias=False), nn.Conv2d(8, 8, 1)
        self.line, self.unbatched = nn.Conv1d(8, 8, 3, stride=2), nn.Conv2d(3, 2, 2)
        self.tokens = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4, bias=False))
        self.pixels = nn.Linear(8, 3)

    def forward(self, x):
        y = self.joined(torch.cat([self.grouped(x), self.same(x)], 1))
        tokens = self.tokens(self.line(y.flatten(2)).transpose(1, 2))
        return tokens, self.unbatched(x[0]), self.pixels(y.permute(0, 2, 3, 1))


def images(count, *shape):
    return [(torch.randn(*(shape or (2, 3, 8, 8))),) for _ in range(count)]


def deploy(model, folder, backend, precision, example=None, **options):
    pytest.importorskip(backend)
    cfg = {"backend_config": {"precision": precision}}
    example = images(1)[0] if example is None else example
    return mmrewrite.export(model, example, work_dir=folder, backend=backend, cfg=cfg, **options)


def error_of(folder, model, x):
    with torch.no_grad():
        pairs = [mmrewrite.load(folder)(x), model(x)]
    actual, expected = ([each] if torch.is_tensor(each) else each for each in pairs)
    return max(((a - b).norm() / b.norm()).item() for a, b in zip(actual, expected, strict=True))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def delegated(monkeypatch):
    """Each node that XNNPACK is given, as its kind and the type of its first input."""
    module = pytest.importorskip("executorch.backends.xnnpack.xnnpack_preprocess")
    serialize, found = module.serialize_xnnpack_binary, []

    def spy(graph, *args, **kwargs):
        values = [each.xvalue_union for each in graph.xvalues]
        types = {v.id_out: v.datatype.name for v in (getattr(v, "tensor_value", v) for v in values)}
        for node in (each.xnode_union for each in graph.xnodes):
            first = getattr(node, "input1_id", getattr(node, "input_id", None))
            found.append((type(node).__name__[3:], types[first].removeprefix("xnn_datatype_")))
        return serialize(graph, *args, **kwargs)

    monkeypatch.setattr(module, "serialize_xnnpack_binary", spy)
    return found


def types_of(delegated, *kinds):
    return [dtype for kind, dtype in delegated if kind in kinds]


def test_executorch_runs_a_residual_network_in_integers(tmp_path, delegated):
    quantized = quantize(Residual().eval(), images(12))
    deploy(quantized, tmp_path, "executorch", "int8", check=False)
    assert types_of(delegated, "Conv2d", "DepthwiseConv2d", "MaxPooling2d", "Add") == ["qint8"] * 6
    assert types_of(delegated, "FullyConnected") == ["qdint8"]
    for scale in (1, 0, 30):  # the last is far beyond the grids
        assert error_of(tmp_path, quantized, images(1)[0][0] * scale) < 2e-3


@pytest.mark.slow
def test_executorch_computes_in_float_what_has_no_integer_kernel(tmp_path, delegated):
    quantized = quantize(Assorted().eval(), images(12))
    result = deploy(quantized, tmp_path, "executorch", "int8")
    assert "7 of the 8 quantized layers" in " ".join(result.report.notes)
    assert sorted(types_of(delegated, "Conv2d", "DepthwiseConv2d")[:5]) == ["fp32", *["qint8"] * 4]
    assert error_of(tmp_path, quantized, images(1)[0][0]) < 5e-3


@pytest.mark.slow
def test_executorch_in_half_precision(tmp_path, delegated):
    model = Residual().eval()
    model.stem[1].running_var.uniform_(0.1, 4)
    deploy(model, tmp_path, "executorch", "fp16")
    assert set(types_of(delegated, "Conv2d", "DepthwiseConv2d", "Add")[:5]) == {"fp16"}
    assert error_of(tmp_path, model, images(1)[0][0]) < 5e-3


@pytest.mark.slow
def test_executorch_takes_channels_last_weights(tmp_path):
    class Tokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.narrow = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1)

        def forward(self, x):
            return self.narrow(self.wide(x)).permute(0, 2, 3, 1).view(2, -1)

    model = Tokens().eval().to(memory_format=torch.channels_last)
    deploy(model, tmp_path, "executorch", "fp32")
    assert error_of(tmp_path, model, images(1)[0][0]) < 1e-5
    assert not model.wide.weight.is_contiguous()


@pytest.mark.slow
def test_executorch_runs_recurrent_layers_at_any_length(tmp_path):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 5, batch_first=True, bidirectional=True, proj_size=3)
            self.gru = nn.GRU(6, 3, num_layers=2, bias=False)

        def forward(self, x):
            y, (h, c) = self.lstm(x)
            return h, c, *self.gru(y.transpose(0, 1))

    model, axes = Recurrent().eval(), [{1: mmrewrite.Axis("time", max=20)}]
    deploy(model, tmp_path, "executorch", "fp32", (torch.randn(2, 6, 4),), dynamic_axes=axes)
    for length in (20, 1, 7):
        assert error_of(tmp_path, model, torch.randn(2, length, 4)) < 1e-5


def test_executorch_refuses_int8_without_xnnpack(tmp_path):
    pytest.importorskip("executorch")
    cfg = {"backend_config": {"precision": "int8", "xnnpack": False}}
    with pytest.raises(mmrewrite.ConfigError, match="XNNPACK"):
        mmrewrite.export(Residual(), images(1)[0], work_dir=tmp_path, backend="executorch", cfg=cfg)


class Excited(nn.Module):
    """Convolutions of pooled features, which ncnn holds as a vector, and a norm after a Linear."""

    def __init__(self):
        super().__init__()
        self.wide, self.grouped = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, groups=2)
        self.down, self.up = nn.Conv2d(16, 8, 1), nn.Conv2d(8, 16, 1)
        self.head = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 8))

    def forward(self, x):
        y = F.relu6(self.grouped(self.wide(x).relu()))
        gate = self.up(self.down(F.adaptive_avg_pool2d(y, 1)).relu()).sigmoid()
        return self.head((y * gate).mean((2, 3)))


def integer_layers(folder):
    """Whether each layer with weights reads int8 (1), and writes it (101)."""
    lines = (line.split() for line in (folder / "end2end.param").read_text().splitlines())
    layers = (words for words in lines if words[0].startswith(("Conv", "InnerProduct", "Gemm")))
    return [next((int(w[2:]) for w in words if w.startswith("8=")), 0) for words in layers]


def test_ncnn_runs_a_residual_network_in_integers(tmp_path):
    pytest.importorskip("ncnn")
    model, samples = Residual().eval(), images(12)
    cfg = {"backend_config": {"precision": "int8"}, "calib_config": {"data": samples}}
    mmrewrite.export(model, samples[0], work_dir=tmp_path, backend="ncnn", cfg=cfg)
    assert integer_layers(tmp_path) == [1, 101, 1, 1, 1]
    assert "UnaryOp" not in (tmp_path / "end2end.param").read_text()
    quantized = quantize(model, samples, layer_inputs_only=True, weight_bits=8)
    for scale in (1, 0, 30):
        assert error_of(tmp_path, quantized, images(1)[0][0] * scale) < 1e-3
    mmrewrite.check(model, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "batch", "expected"),
    [(Assorted, 1, 9), (Excited, 2, 7)],
)
def test_ncnn_has_an_integer_form_for_other_layers(tmp_path, kind, batch, expected):
    samples = images(12, batch, 3, 8, 8)
    quantized = quantize(kind().eval(), samples, layer_inputs_only=True, max_error=1)
    deploy(quantized, tmp_path, "ncnn", "int8", samples[0])
    assert sum(map(bool, integer_layers(tmp_path))) == expected  # one for each group
    assert error_of(tmp_path, quantized, torch.randn(batch, 3, 8, 8)) < 2e-3


@pytest.mark.slow
def test_ncnn_in_integers_at_dynamic_sizes_with_a_float_layer(tmp_path):
    options = {"layer_inputs_only": True, "keep_float": ["block.second"]}
    quantized = quantize(Residual().eval(), images(12), **options)
    axes = [{2: mmrewrite.Axis("height", min=4, max=32)}]
    deploy(quantized, tmp_path, "ncnn", "int8", dynamic_axes=axes)
    assert integer_layers(tmp_path) == [1, 1, 0, 1, 1]
    assert error_of(tmp_path, quantized, torch.randn(2, 3, 18, 8)) < 1e-3


@pytest.mark.slow
def test_ncnn_refuses_a_model_with_zero_points(tmp_path):
    with pytest.raises(mmrewrite.ConfigError, match="layer_inputs_only"):
        deploy(quantize(Residual().eval(), images(12)), tmp_path, "ncnn", "int8")
