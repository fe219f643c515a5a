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

    def __init__(self, volume=True):
        super().__init__()
        self.grouped = nn.Conv2d(3, 6, 3, padding=1, groups=3, padding_mode="reflect")
        self.same, self.joined = nn.Conv2d(3, 2, 2, padding="same", bias=False), nn.Conv2d(8, 8, 1)
        self.line = nn.Conv1d(8, 8, 3, stride=2)
        self.other, self.volume = nn.Conv3d(1, 2, 2) if volume else nn.Conv2d(3, 2, 2), volume
        self.tokens = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4, bias=False))
        self.pixels = nn.Linear(8, 3)

    def forward(self, x):
        y = self.joined(torch.cat([self.grouped(x), self.same(x)], 1))
        tokens = self.tokens(self.line(y.flatten(2)).transpose(1, 2))
        other = self.other(x[:, None] if self.volume else x[0])  # 3-D, or without a batch
        return tokens, other, self.pixels(y.permute(0, 2, 3, 1))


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
    quantized = quantize(Assorted(volume=False).eval(), images(12))
    result = deploy(quantized, tmp_path, "executorch", "int8")
    assert "7 of the 8 quantized layers" in str(result.report)
    assert types_of(delegated, "Conv2d", "DepthwiseConv2d")[:4] == ["qint8"] * 4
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


def test_executorch_refuses_int8_without_xnnpack(tmp_path):
    pytest.importorskip("executorch")
    cfg = {"backend_config": {"precision": "int8", "xnnpack": False}}
    with pytest.raises(mmrewrite.ConfigError, match="XNNPACK"):
        mmrewrite.export(Residual(), images(1)[0], work_dir=tmp_path, backend="executorch", cfg=cfg)
