"""LiteRT: what litert-torch gets wrong unaided, its refusals, and the process that it runs in."""

import importlib.util
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.resnet import BasicBlock

import mmrewrite
from mmrewrite.backends.litert import process, rules
from mmrewrite.quantization import quantize
from mmrewrite.runtime.manifest import read_manifest
from mmrewrite.testing import assert_fired

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("litert_torch") is None, reason="litert-torch is not installed"
)
OFTEN_IDLE = (
    rules.alpha_as_product,
    rules.xor_as_comparison,
    rules.resize_by_the_given_scale,
    rules.attend_to_nothing,
)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(function, inputs, folder, **options):
    model = function if isinstance(function, nn.Module) else Calls(function)
    options = {"check": False, **options}
    return mmrewrite.export(model.eval(), inputs, work_dir=folder, backend="litert", **options)


def awkward(x, i, mask):
    return (
        x.add(i, alpha=2).sub(1, alpha=0.5),
        mask ^ mask.flip(0),
        torch.logical_xor(x, i),
        F.interpolate(x, scale_factor=1.7),
        F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        F.scaled_dot_product_attention(x, x, x, mask),
        x.masked_fill(i > 2.5, -torch.inf),
        i.abs() + i.sign() + torch.tensor([1, 2, 3, 4, 5]),
        x.double().cos().float(),
        *x.round().sort(stable=True, dim=-1),
        *i.sort(stable=True, dim=0, descending=True),
        x.cummax(2).values,
        x[0, 0].scatter_add(0, i[:3] % 4, x[0, 1]),
        x,
    )


def operands(seed):
    torch.manual_seed(seed)
    mask = torch.rand(4, 4) > 0.5
    mask[1] = seed == 0
    return torch.randn(1, 2, 4, 5).round(decimals=1), torch.randint(-5, 5, (4, 5)), mask


def test_calls_that_the_converter_refuses_or_changes(tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    result = export(awkward, operands(0), tmp_path)
    for rule in (*OFTEN_IDLE, rules.sort_by_topk, rules.scatter_by_comparison):
        assert_fired(result, rule)
    runner, (x, i, mask) = mmrewrite.load(tmp_path), operands(1)
    torch.testing.assert_close(runner(x, i, mask), awkward(x, i, mask))
    with pytest.raises(mmrewrite.ExportError, match="32"):
        runner(x, i + 2**40, mask)
    names = Interpreter(str(tmp_path / "end2end.tflite")).get_signature_list()["serving_default"]
    inputs = read_manifest(tmp_path).part().signature.inputs
    assert set(names["inputs"]) == {spec.name for spec in inputs}
    assert b"test_litert" not in (tmp_path / "end2end.tflite").read_bytes()
    assert "litert_torch" not in sys.modules


@pytest.mark.slow
def test_near_misses_are_left_alone(tmp_path):
    def plain(x, i, mask):
        resized = F.interpolate(x + 1, scale_factor=2)
        return resized, i ^ i.flip(0), F.scaled_dot_product_attention(x, x, x)

    result = export(plain, operands(0), tmp_path)
    for rule in OFTEN_IDLE:
        with pytest.raises(AssertionError, match="idle"):
            assert_fired(result, rule)
    torch.testing.assert_close(mmrewrite.load(tmp_path)(*operands(1)), plain(*operands(1)))


def kernels_in(folder):
    """Each operator's kind, and the dtypes of its first two operands."""
    from ai_edge_litert.interpreter import Interpreter

    steps = Interpreter(str(folder / "end2end.tflite"))._get_ops_details()
    return [" ".join([s["op_name"], *(t.__name__ for t in s["operand_types"][:2])]) for s in steps]


class Quantizable(nn.Module):
    """Integer layers with a shortcut, float operators between them, and layers that stay float."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block, self.gate = BasicBlock(8, 8), nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.kept, self.line = nn.Conv2d(8, 8, 1), nn.Conv1d(8, 8, 3)
        self.tokens = nn.Sequential(nn.Linear(8, 160), nn.ReLU(), nn.Linear(160, 16, bias=False))
        self.pixels = nn.Linear(8, 3)

    def forward(self, x):
        y = self.kept(self.gate(self.block(self.stem(x))).sigmoid() * 3)
        return self.tokens(self.line(y.flatten(2)).mT), self.pixels(y.permute(0, 2, 3, 1))


def test_a_quantized_model_runs_in_integer_kernels(tmp_path):
    torch.manual_seed(0)
    samples = [(torch.randn(1, 3, 12, 12),) for _ in range(8)]
    quantized = quantize(Quantizable(), samples, weight_bits=8, keep_float=["kept"], max_error=1)
    export(quantized, samples[0], tmp_path, cfg={"backend_config": {"precision": "int8"}})
    kernels = kernels_in(tmp_path)
    assert "8 of the 8 quantized layers" in (tmp_path / "report.html").read_text()
    assert kernels.count("CONV_2D int8 int8") == 4, kernels
    assert {"ADD int8 int8", "MAX_POOL_2D int8", "DEPTHWISE_CONV_2D int8 int8"} <= set(kernels)
    assert {"LOGISTIC float32", "CONV_2D float32 float32"} <= set(kernels), kernels
    runner = mmrewrite.load(tmp_path)
    for scale in (1, 0, 30):  # the last is far beyond the grids
        x = torch.randn(1, 3, 12, 12) * scale
        for actual, expected in zip(runner(x), quantized(x), strict=True):
            assert (actual - expected).norm() < 5e-3 * expected.norm()


@pytest.mark.slow
def test_half_precision_halves_the_weights(tmp_path):
    model, x = nn.Linear(256, 256), torch.randn(1, 256)
    export(model, (x,), tmp_path, cfg={"backend_config": {"precision": "fp16"}}, check=True)
    assert (tmp_path / "end2end.tflite").stat().st_size < 0.55 * 4 * 256 * 256


def selects(x):
    return x[x > 0] * 2


def overflows(x):
    return x.long() + 2**40


def multiplies_bytes(x):
    return x.to(torch.int8).abs() @ x.to(torch.int8).mT


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (selects, r"follow the data:\n.*\n.*x\[x > 0\]"),
        (overflows, r"32 bits.*\n.*\n.*x.long\(\) \+ 2\*\*40"),
        pytest.param(multiplies_bytes, r"\n.*\n.*x.to\(torch.int8\)", marks=pytest.mark.slow),
    ],
)
def test_a_refusal_names_the_line(tmp_path, monkeypatch, function, said):
    monkeypatch.setenv("MMREWRITE_SEARCH_TIMEOUT", "0.01")
    with pytest.raises(mmrewrite.ExportError, match=said):
        export(function, (torch.randn(1, 4, 4),), tmp_path)


def test_the_converters_process_is_kept_and_may_crash():
    worker = process._Worker()
    try:
        first = worker.call("os:getpid", ())
        assert worker.call("os:getpid", ()) == first != os.getpid()
        with pytest.raises(mmrewrite.ExportError, match="litert-torch crashed") as caught:
            worker.call("os:_exit", (3,))
        assert "exit status 3" in str(caught.value)
        assert worker.call("os:getpid", ()) != first
    finally:
        worker.stop()
