"""The passes on norms, adapters and tied embeddings keep the numbers, and store no weight twice."""

from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import mmrewrite
from mmrewrite.backends import onnx_files


def exported(model, make_input, folder, **options):
    """Return the file's graph and its operators, having compared the numbers at other sizes."""
    options |= {"work_dir": folder, "dynamic_axes": [{1: "tokens"}], "check": False}
    result = mmrewrite.export(model.eval(), (make_input(3),), **options)
    onnx.checker.check_model(result.files[0])
    for x in map(make_input, (1, 19)):
        assert_close(mmrewrite.load(folder)(x), model(x), atol=1e-4, rtol=1e-4)
    graph = onnx.load(result.files[0], load_external_data=False).graph
    return graph, Counter(node.op_type for node in graph.node)


def features(tokens):
    x = torch.randn(2, tokens, 8) * 30
    x[0, 0], x[1, 0] = 0, x[1, 0] * 1e-5  # where eps matters
    return x


def ids(tokens):
    return torch.randint(1100, (2, tokens))


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.weight = nn.RMSNorm(8, eps=1e-3), nn.Parameter(torch.randn(8))
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        a, b, c = x + x.sin(), x + x.tanh(), x + x[:, :1]
        return [
            self.norm(a) + a,
            b * torch.rsqrt(b.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + self.weight),
            self.weight * (c / ((c * c).mean(2, keepdim=True) + 1e-4).sqrt()),
            x * (x.square().mean(-1, keepdim=True) + 0.1) ** -0.5,
            (d := x + 1) * torch.rsqrt(d.square().mean(1, keepdim=True) + 1e-6),
            x * torch.rsqrt((x * 2).square().mean(-1, keepdim=True) + 1e-6),
        ]


@pytest.mark.parametrize("portable", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_rms_norms(portable, tmp_path):
    cfg = {"backend_config": {"portable": portable}}
    _, operators = exported(Norms(), features, tmp_path, cfg=cfg)
    assert operators["SkipSimplifiedLayerNormalization"] == (0 if portable else 2)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    onnxruntime.InferenceSession(tmp_path / "end2end.onnx", options)
    loaded = Counter(node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node)
    assert loaded["ReduceMean"] == 2


class Adapted(nn.Module):
    def __init__(self, adapt):
        super().__init__()
        self.base, self.adapt = nn.Linear(8, 6), adapt
        self.a, self.b = nn.Parameter(torch.randn(2, 8)), nn.Parameter(torch.randn(6, 2))

    def forward(self, x):
        return self.adapt(self, x)


class Each(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


FOLDED = [
    lambda m, x: x @ m.base.weight.T + 0.5 * (x @ m.a.T) @ m.b.T,
    lambda m, x: F.linear(F.linear(x, m.a), m.b) / 4 + m.base(x),
    lambda m, x: m.base(y := x[0]) + F.linear(F.linear(y, m.a), m.b) * 2,
]
KEPT = [
    lambda m, x: m.base(x) + (x @ m.a.T).relu() @ m.b.T,
    lambda m, x: m.base(x) + x.tanh() @ m.a.T @ m.b.T,
    lambda m, x: (y := m.base(x)) + x @ m.a.T @ m.b.T + y.sin(),
]


@pytest.mark.parametrize(
    "backend", ["onnxruntime", pytest.param("openvino", marks=pytest.mark.slow)]
)
def test_adapters_by_hand(backend, tmp_path):
    pytest.importorskip(backend)
    model, x = Each(map(Adapted, FOLDED + KEPT)).eval(), features(3)
    result = mmrewrite.export(model, (x,), work_dir=tmp_path, backend=backend, check=False)
    assert result.report.rules["fold_lora"].calls == len(FOLDED)
    assert_close(mmrewrite.load(tmp_path)(x := features(3)), model(x), atol=1e-3, rtol=1e-4)


@pytest.mark.slow
def test_adapters_of_peft(tmp_path):
    peft = pytest.importorskip("peft")
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    layers = [nn.Embedding(1100, 8), nn.Linear(8, 2000), conv1d(12, 2000), nn.Unflatten(2, (3, 4))]
    model = nn.Sequential(*layers, Turn(), nn.Conv2d(3, 5, 3, stride=2, padding=1))
    config = peft.LoraConfig(r=2, target_modules=[*"0125"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.add_adapter("second", peft.LoraConfig(r=3, target_modules=["1"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    _, operators = exported(model, ids, tmp_path)
    assert [operators[name] for name in ("Gather", "MatMul", "Gemm", "Conv")] == [1] * 4


class Turn(nn.Module):
    def forward(self, x):
        return x.transpose(1, 2)


def test_tied_embedding(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "INLINE_BYTES", 0)
    model = nn.Sequential(nn.Embedding(1100, 16), nn.Tanh(), nn.Linear(16, 1100, bias=False))
    model[2].weight = model[0].weight
    graph, operators = exported(model, ids, tmp_path)
    assert not operators["Transpose"]
    assert (tmp_path / "end2end.onnx.data").stat().st_size == model[0].weight.nbytes
    assert graph.node[0].input[0] != graph.node[-1].input[1]
