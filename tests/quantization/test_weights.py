"""The precisions `int8_weights` and `int4`."""

import copy
import re

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mmrewrite
from mmrewrite.checking.rounded_activations import problem_with_rounding
from mmrewrite.quantization import AccuracyError
from mmrewrite.quantization.samples import Sample
from mmrewrite.quantization.weights.blocks import Format, round_matrix
from mmrewrite.quantization.weights.layers import rounded_in, rounding_activations
from mmrewrite.quantization.weights.pipeline import Data, quantize_weights
from mmrewrite.quantization.weights.recipe import replay_rounding

AXES = [{0: "batch", 1: "sequence"}]


class Tokens(nn.Module):
    """Each spelling of a linear layer, widths that no block divides, and a tied table."""

    def __init__(self, width=72, vocabulary=301, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.table = nn.Embedding(vocabulary, width, padding_idx=0)
        self.gate, self.up = nn.Linear(width, 191), nn.Linear(width, 191, bias=False)
        self.down = nn.Parameter(torch.randn(191, width) / 14)
        self.conv1d = nn.Parameter(torch.randn(width, width) / 9)
        self.bias = nn.Parameter(torch.randn(width))

    def forward(self, ids):
        x = self.table(ids)
        x = x + (F.silu(self.gate(x)) * self.up(x)) @ self.down
        x = x + torch.addmm(self.bias, x.flatten(0, 1), self.conv1d).view(x.shape)
        return F.linear(x / 20, self.table.weight)


def ids(*shape, seed=0):
    return torch.randint(301, shape, generator=torch.Generator().manual_seed(seed))


TEXTS = [(ids(2, 48, seed=seed),) for seed in range(8)]


def config(precision, backend="onnxruntime", portable=None, **calib):
    settings = {"portable": True} if portable else {}
    backend_config = {"type": backend, "precision": precision, **settings}
    return {"backend_config": backend_config, "calib_config": calib}


def exported(model, folder, *args, **calib):
    cfg = config(*args, **calib)
    return mmrewrite.export(model, (ids(2, 5),), work_dir=folder, cfg=cfg, dynamic_axes=AXES)


def quantized(model, data=TEXTS, bits=4, **options):
    samples = [Sample.of(each, "sample") for each in data]
    return quantize_weights(model, samples[0], lambda _: Data(samples), bits, **options)


def modes(model):
    return {name: layer.mode for name, layer in model.quantization_report.layers.items()}


def kl(expected, actual):
    want, got = (torch.as_tensor(x).detach().log_softmax(-1) for x in (expected, actual))
    return float((want.exp() * (want - got)).sum(-1).mean())


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def stored_bytes(path):
    return sum(len(tensor.raw_data) for tensor in onnx.load(path).graph.initializer)


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    model, folder = Tokens(), tmp_path_factory.mktemp("int4")
    before = copy.deepcopy(model.state_dict())
    result = exported(model, folder, "int4", data=TEXTS, max_error=10)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert type(model) is Tokens and not rounded_in(model)
    return model, folder, result


def test_every_spelling_is_packed_and_a_tied_table_is_stored_once(int4):
    model, folder, _ = int4
    found = operators(folder / "end2end.onnx")
    assert found.count("MatMulNBits") == 5 and found.count("GatherBlockQuantized") == 1
    assert not {"MatMul", "Gemm"} & set(found)
    assert stored_bytes(folder / "end2end.onnx") < sum(p.nbytes for p in model.parameters()) / 4.5


def test_the_reported_kl_is_that_of_the_file(int4):
    model, folder, result = int4
    text = " ".join(result.report.notes)
    reported = float(re.search(r"KL divergence is (\S+) and top-1 agreement", text)[1])
    run, held_out = mmrewrite.load(folder), torch.cat([TEXTS[1][0], TEXTS[5][0]])
    assert kl(model(held_out), run(held_out)) == pytest.approx(reported, rel=0.02)
    assert "Perplexity" in text and "2 samples set aside; 6 others" in text


def test_activations_are_rounded_as_the_kernel_does_it(int4):
    model, folder, _ = int4
    reference, x = replay_rounding(model, folder / "quantization.npz"), ids(3, 17, seed=9)
    actual = torch.as_tensor(mmrewrite.load(folder)(x))
    with torch.no_grad():
        exact = (reference(x) - actual).abs().median()
        with rounding_activations(reference):
            rounded = (reference(x) - actual).abs().median()
    assert rounded < exact / 100


def test_a_later_check_needs_no_data_and_refuses_other_weights(int4, monkeypatch):
    model, folder, _ = int4
    monkeypatch.setenv("MMREWRITE_SEARCH_TIMEOUT", "1")
    assert mmrewrite.check(model, folder).status == "passed"
    other = copy.deepcopy(model)
    other.down.data *= 1.05
    with pytest.raises(mmrewrite.MismatchError, match="rounded as in the export"):
        mmrewrite.check(other, folder)
    with pytest.raises(mmrewrite.ConfigError, match="Give the model that was exported"):
        mmrewrite.check(Tokens(width=64), folder)


def test_a_kernel_that_rounds_too_coarsely_is_refused():
    exact = torch.randn(4, 50)
    simulated, usual, coarse = (exact + torch.randn(4, 50) * size for size in (0.01, 0.02, 0.2))
    usual[0] = 0  # one token has gone to another expert
    assert problem_with_rounding(["y"], [exact], [simulated], [usual]) is None
    assert "y is typically off" in problem_with_rounding(["y"], [exact], [simulated], [coarse])


@pytest.mark.parametrize(
    ("precision", "backend", "portable"),
    [
        ("int8_weights", "onnxruntime", False),
        ("int4", "onnxruntime", True),
        pytest.param("int8_weights", "onnxruntime", True, marks=pytest.mark.slow),
        ("int4", "openvino", False),
        pytest.param("int8_weights", "openvino", False, marks=pytest.mark.slow),
    ],
)
def test_other_forms_without_data(tmp_path, precision, backend, portable):
    pytest.importorskip(backend)
    model, x = Tokens(), ids(3, 11, seed=4)
    result = exported(model, tmp_path, precision, backend, portable, max_error=10)
    assert "measured on the example" in " ".join(result.report.notes)
    assert kl(model(x), mmrewrite.load(tmp_path)(x)) < (0.01 if precision == "int4" else 1e-4)
    path = tmp_path / ("end2end.bin" if backend == "openvino" else "end2end.onnx")
    size = path.stat().st_size if backend == "openvino" else stored_bytes(path)
    assert size < sum(p.nbytes for p in model.parameters()) / (4.5 if precision == "int4" else 2.7)
    if portable:
        onnx.checker.check_model(path, full_check=True)
        assert {node.domain for node in onnx.load(path).graph.node} == {""}


class Mixed(nn.Module):
    """Slices of one weight, experts, a weight that is also read otherwise, and near misses."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.attention = nn.MultiheadAttention(96, 4, batch_first=True)
        self.experts = nn.Parameter(torch.randn(3, 96, 96) / 10)
        self.both_ways = nn.Parameter(torch.randn(100, 96) / 10)
        self.added, self.narrow = nn.Parameter(torch.randn(7, 96)), nn.Linear(3, 96)

    def forward(self, x):
        x = x + self.added + self.narrow(x[..., :3])
        y = x.flip(1)
        x = x + self.attention(x, y, y, need_weights=False)[0]
        x = sum((x @ self.experts[e]).tanh() for e in range(3))
        return F.linear(x, self.both_ways) @ self.both_ways


def test_views_of_weights_and_weights_that_stay_in_float(tmp_path):
    model, x = Mixed().eval(), torch.randn(2, 7, 96)
    result = mmrewrite.export(model, (x,), work_dir=tmp_path, cfg=config("int8_weights"))
    rows = next(each.rows for each in result.report.sections if "weights" in each.title)
    assert {row["layer"] for row in rows if row["mode"] == "float"} == {"added", "narrow.weight"}
    assert operators(tmp_path / "end2end.onnx").count("MatMulNBits") == 7
    assert stored_bytes(tmp_path / "end2end.onnx") < sum(p.nbytes for p in model.parameters()) / 3
    x = torch.randn(2, 7, 96)
    assert (mmrewrite.load(tmp_path)(x) - model(x)).norm() < 0.03 * model(x).norm()


def test_error_feedback_beats_a_searched_range_which_beats_none():
    torch.manual_seed(0)
    weight, x = torch.randn(40, 150), torch.randn(600, 30) @ torch.randn(30, 150)
    x += torch.randn_like(x)
    searched, fed = (round_matrix(weight, Format(4, 64), hessian) for hessian in (None, x.T @ x))
    plain = type(searched).nearest(weight, Format(4, 64))
    assert (searched.values() - weight).norm() < (plain.values() - weight).norm()
    errors = [(x @ (each.values() - weight).T).norm() for each in (searched, fed)]
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("hessian", [None, torch.zeros(33, 33), torch.ones(33, 33)])
def test_edge_rows_are_rounded_within_a_step(bits, hessian):
    rows = [0.0, 1.0, -1e-20, 1e15]
    weight = torch.tensor(rows)[:, None].expand(4, 33)
    values = round_matrix(weight, Format(bits, 16), hessian).values()
    torch.testing.assert_close(values, weight, rtol=0.07, atol=0)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))

    def forward(self, x):
        shares = (0.05, 0.05, 1, 0.05)
        return sum(
            s * f(x.roll(n, 1)) for n, (s, f) in enumerate(zip(shares, self.layers, strict=True))
        )


ROWS = [(torch.randn(64, 64, generator=torch.Generator().manual_seed(n)),) for n in range(8)]


@pytest.mark.parametrize("budget", [{"max_error": 0.02}, {"max_megabytes": 0.03}])
def test_bits_go_to_the_sensitive_layer(budget):
    result = quantized(Branches(), ROWS, **budget)
    assert [name for name, mode in modes(result).items() if mode == "int8"] == ["layers.2.weight"]


def test_layers_that_read_one_input_get_the_same_bits():
    model = Tokens()
    model.up.weight.data *= 10
    for budget in np.geomspace(5e-4, 2e-2, 4):
        result = quantized(model, max_error=budget)
        assert result.quantization_report.error <= budget
        assert modes(result)["gate.weight"] == modes(result)["up.weight"]


def test_the_default_budget_repairs_damage_and_refuses_a_size_that_forces_it():
    model = Tokens()
    model.table.weight.data[:, ::16] *= 15  # outliers, which leave the other values few steps
    model.register_forward_hook(lambda module, args, y: y - 1e3 * F.one_hot(args[0], 301))
    damaged = quantized(model, max_error=100).quantization_report
    assert damaged.error > 0.2 and quantized(model).quantization_report.error <= 0.05
    size = damaged.megabytes + 0.021
    with pytest.raises(AccuracyError, match=r"within max_megabytes=.*KL.*table.weight"):
        quantized(model, max_megabytes=size)
    assert quantized(model, max_megabytes=size, max_error=100).quantization_report.error > 0.2


def test_keep_float_takes_modules_and_weights():
    found = modes(quantized(Tokens(), bits=8, keep_float=["gate", "d*n"]))
    assert [name for name, mode in found.items() if mode == "float"] == ["down", "gate.weight"]


@pytest.mark.parametrize(
    ("model", "cfg", "message"),
    [
        (Tokens, config("int4", "torchscript"), "no precision 'int4'"),
        (Tokens, config("int4", max_megabytes=0.01), "with every layer at 4 bits, it takes"),
        (Tokens, config("int8_weights", max_error=1e-9), "with 8 bits for every layer"),
        (Tokens, config("int4", max_megabytes=-1), "max_megabytes"),
        (Tokens, config("int4", keep_float=["gait"]), "gate"),
        (Tokens, config("int4", data=[]), "is empty"),
        (lambda: Tokens().half(), config("int4"), r"Call float\(\)"),
    ],
)
def test_refusals(tmp_path, model, cfg, message):
    with pytest.raises((mmrewrite.ConfigError, AccuracyError), match=message):
        mmrewrite.export(model(), (ids(2, 5),), work_dir=tmp_path, cfg=cfg)


def test_fused_encoder_layers_and_layers_that_no_sample_reaches_are_rounded():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True)
            self.rare = nn.Linear(64, 64)

        def forward(self, x):
            return self.rare(x) if x.isnan().any() else self.layer(x[None])

    assert list(modes(quantized(Encoder().eval(), ROWS, bits=8)).values()) == ["int8"] * 5


def test_a_model_whose_copy_runs_the_original_is_refused():
    model = nn.Linear(64, 64)
    weight = model.weight
    model.forward = lambda x: F.linear(x, weight)
    with pytest.raises(mmrewrite.ConfigError, match="closure"):
        quantized(model, ROWS)


class Choosing(nn.Module):
    def __init__(self, with_cond):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.a, self.b = (nn.Linear(64, 64) for _ in range(3))
        self.with_cond = with_cond

    def forward(self, x):
        x = self.first(x)
        if self.with_cond:
            return torch.cond(x.sum() > 0, lambda x: self.a(x), lambda x: self.b(x), (x,))
        return self.a(x) if x.sum() > 0 else self.b(x)


@pytest.mark.slow
@pytest.mark.parametrize("with_cond", [False, True])
def test_layers_in_branches(tmp_path, with_cond):
    mmrewrite.export(Choosing(with_cond), ROWS[0], work_dir=tmp_path, cfg=config("int8_weights"))
    graph = onnx.load(tmp_path / "end2end.onnx").graph
    sides = [each.g for node in graph.node if node.op_type == "If" for each in node.attribute]
    assert [[x.op_type for x in side.node].count("MatMulNBits") for side in sides] == [1, 1]


@pytest.mark.slow
def test_a_pipeline_calibrates_on_its_recorded_calls(tmp_path):
    app = nn.ModuleDict({"branches": Branches(), "norm": nn.LayerNorm(64)}).eval()

    def scenario():
        return [app["norm"](app["branches"](x)) for (x,) in ROWS]

    result = mmrewrite.export_pipeline(app, scenario, work_dir=tmp_path, cfg=config("int4"))
    assert "samples set aside" in " ".join(result.report.notes)
    assert sum(operators(x).count("MatMulNBits") for x in tmp_path.glob("*.onnx")) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "portable"), [("onnxruntime", False), ("onnxruntime", True), ("openvino", False)]
)
def test_one_index_a_vector_and_a_scaled_product(tmp_path, backend, portable):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.linear = nn.Embedding(301, 200), nn.Linear(200, 48)

        def forward(self, one, some):
            vector, rows, layer = self.table(one), self.table(some), self.linear
            scaled = torch.addmm(layer.bias, rows, layer.weight.T, alpha=2)
            return layer(vector), scaled, torch.einsum("ik,nk->in", rows, layer.weight)

    pytest.importorskip(backend)
    cfg = config("int4", backend, portable, max_error=10)
    result = mmrewrite.export(Odd(), (torch.tensor(7), ids(3)), work_dir=tmp_path, cfg=cfg)
    assert result.report.status == "passed"
    assert (
        max(x.stat().st_size for x in tmp_path.glob("end2end.*")) < 90_000
    )  # the weights take 280,000 in float


@pytest.mark.slow
def test_a_cut_model(tmp_path):
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    cfg = {
        **config("int8_weights"),
        "partition_config": {"partition_cfg": [{"end": "1:output"}, {"start": "2"}]},
    }
    mmrewrite.export(model, ROWS[0], work_dir=tmp_path, cfg=cfg)
    assert [operators(x).count("MatMulNBits") for x in tmp_path.glob("*.onnx")] == [1, 1]
