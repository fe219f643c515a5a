"""A pipeline as a whole: the comparison end to end, weights, precisions and the command."""

import copy
import json

import onnx
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mmrewrite
from mmrewrite import ExportError, MismatchError
from mmrewrite.cli.main import main


class Gain(nn.Module):
    gain = 1.0

    def forward(self, x):
        return x * self.gain


def test_an_attribute_that_the_application_sets_is_found_though_the_result_hides_it(tmp_path):
    app = nn.ModuleDict({"first": nn.Tanh(), "second": Gain()})

    def scenario():
        app.second.gain = 3.0
        return app.second(app.first(torch.randn(3))).argmax()

    with pytest.raises(MismatchError, match="The part second alone gives another result"):
        mmrewrite.export_pipeline(app, scenario, work_dir=tmp_path)
    assert app.second.gain == 1.0


@pytest.mark.parametrize("returns", [True, False])
def test_a_part_that_is_wrong_on_one_call_of_many_is_named(tmp_path, returns):
    app = nn.ModuleDict({"first": nn.Tanh(), "second": Gain()})

    def scenario():
        for step in range(200):
            app.second.gain = 3.0 if step == 199 else 1.0
            y = app.second(app.first(torch.randn(3)))
        return {"scores": y.tolist()} if returns else None

    with pytest.raises(MismatchError, match="The part second alone causes") as caught:
        mmrewrite.export_pipeline(app, scenario, work_dir=tmp_path / "out")
    assert caught.value.report.status == "failed" and not (tmp_path / "out").exists()


class Predictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def encode(self, image):
        self.features = image.tanh()
        self.total.copy_(image.sum())
        return image.mean()

    def decode(self, x):
        return x * self.features


def test_a_value_that_a_part_leaves_in_an_attribute_may_not_be_read_outside_it(tmp_path):
    app, x = Predictor(), torch.randn(3)
    app.encode(x)
    for parts, scenario in [
        (["encode", "decode"], lambda: (app.encode(x), app.decode(x))),
        (["encode"], lambda: app.encode(x) + app.total),
    ]:
        with pytest.raises(ExportError, match="part encode sets its attribute features, total"):
            mmrewrite.export_pipeline(app, scenario, work_dir=tmp_path, parts=parts)
    result = mmrewrite.export_pipeline(
        app, lambda: app.encode(x), work_dir=tmp_path, parts=["encode"]
    )
    assert result.report.status == "passed" and app.total == x.sum()


def test_a_part_with_state_is_refused_under_its_own_name(tmp_path):
    class Total(nn.Module):
        total = 0

        def forward(self, x):
            self.total = self.total + x
            return self.total

    app = nn.ModuleDict({"summer": Total()})
    message = r"(?s)In the part summer: .*in summer\.total.*Pass the state as an argument"
    with pytest.raises(MismatchError, match=message):
        mmrewrite.export_pipeline(app, lambda: app.summer(torch.ones(2)), work_dir=tmp_path)


def test_a_result_that_cannot_be_compared_is_not_called_passed(tmp_path):
    app, generator = nn.Tanh(), torch.Generator()

    def unseeded():
        return app(torch.randn(3, generator=generator))

    def chaotic():
        x = torch.rand(64)
        for _ in range(80):
            x = app(x).mul(9).sin()
        return x

    for scenario, reason in [(unseeded, "doesn't repeat itself"), (chaotic, "rounding alone")]:
        with pytest.warns(UserWarning, match=reason):
            assert (
                mmrewrite.export_pipeline(app, scenario, work_dir=tmp_path).report.status
                == "not run"
            )


@pytest.mark.slow
def test_an_argument_that_only_other_sizes_change_is_not_left_stale(tmp_path):
    class Window(nn.Module):
        def forward(self, cache):
            total = cache["rows"].sum()
            if len(cache["rows"]) > 20:
                cache["rows"] = cache["rows"][-20:]
            return total

    app = Window()

    def scenario(*sizes):
        caches = [{"rows": torch.randn(n)} for n in sizes]
        return list(map(app, caches)), caches

    with pytest.warns(UserWarning, match="delivered for these sizes only"):
        mmrewrite.export_pipeline(app, lambda: scenario(3, 5), work_dir=tmp_path)
    with mmrewrite.deployed(app, tmp_path), pytest.raises(ExportError):
        scenario(21)
    with pytest.raises(MismatchError, match=r"whether it changes cache\.rows depends on the input"):
        cfg = {"onnx_config": {"narrow": False}}
        mmrewrite.export_pipeline(app, lambda: scenario(3, 5), work_dir=tmp_path, cfg=cfg)
    mmrewrite.export_pipeline(app, lambda: scenario(3, 25), work_dir=tmp_path)
    with mmrewrite.deployed(app, tmp_path):
        assert [len(cache["rows"]) for cache in scenario(7, 33)[1]] == [7, 20]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(4000, 64), nn.Linear(64, 4000, bias=False)
        self.head.weight = self.words.weight

    def score(self, length):
        return self.head(self.words(torch.arange(length)[None]))


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_weight_that_one_part_transposes_is_stored_once(tmp_path, backend):
    pytest.importorskip(backend)
    app = Tied()
    expected, weights = app.score(9), app.words.weight.nbytes
    result = mmrewrite.export_pipeline(
        app, lambda: (app.score(2), app.score(3)), work_dir=tmp_path, backend=backend
    )
    sizes = [file.stat().st_size for file in result.files if not file.name.startswith("report")]
    assert sum(sizes) < 1.1 * weights
    nn.init.zeros_(app.words.weight)
    with mmrewrite.deployed(app, tmp_path):
        assert_close(app.score(9), expected, atol=1e-4, rtol=1e-4)


def test_each_part_has_its_own_precision_and_is_calibrated_on_its_calls(tmp_path):
    app = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("whole", "halved", "integer")})
    original = copy.deepcopy(app)

    def run(app, count):
        return torch.cat(
            [app.integer(app.halved(app.whole(50 * torch.randn(4, 32)))) for _ in range(count)]
        )

    cfg = {"pipeline_config": {"precision": {"halved": "fp16", "integer": "int8"}}}
    report = mmrewrite.export_pipeline(app, lambda: run(app, 40), work_dir=tmp_path, cfg=cfg).report
    assert report.status == "passed" and report.precision == "mixed"
    nodes = {
        name: {n.op_type for n in onnx.load(tmp_path / f"{name}.onnx").graph.node} for name in app
    }
    assert [name for name in app if "QuantizeLinear" in nodes[name]] == ["integer"]
    assert "Cast" in nodes["halved"] - nodes["whole"]
    torch.manual_seed(1)
    expected = run(original, 3)
    torch.manual_seed(1)
    with mmrewrite.deployed(app, tmp_path):
        assert 1e-4 < (run(app, 3) - expected).norm() / expected.norm() < 0.05


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.LazyLinear(2)

    def forward(self, x):
        return self.linear(x).detach().numpy(), "scores"


@pytest.mark.parametrize("backend", ["onnxruntime", "executorch"])
def test_a_lazy_part_that_returns_an_array_runs_where_axes_need_bounds_too(tmp_path, backend):
    pytest.importorskip(backend)
    app, x = Head(), torch.randn(12, 4)
    mmrewrite.export_pipeline(
        app, lambda: (app(x[:2]), app(x[:3])), work_dir=tmp_path, backend=backend
    )
    with mmrewrite.deployed(app, tmp_path):
        scores, name = app(x)
    assert type(scores) is type(app(x)[0]) and name == "scores"
    assert_close(scores, app(x)[0])


def test_the_command_takes_the_application_and_its_scenario_from_a_factory(tmp_path, capsys):
    (tmp_path / "two_steps.py").write_text(
        "import torch, types\n"
        "def build():\n"
        "    app = types.SimpleNamespace(a=torch.nn.Tanh(), b=torch.nn.ReLU())\n"
        "    return app, lambda: app.b(app.a(torch.randn(2, 3)))\n"
    )
    (tmp_path / "cfg.yaml").write_text("model: two_steps.py:build\npipeline_config: {parts: [a]}\n")
    command = ["deploy", str(tmp_path / "cfg.yaml"), "--work-dir", str(tmp_path / "out"), "--json"]
    assert main([*command, "--dynamic-axes", "a:input:0=batch"]) == 0
    assert list(json.loads(capsys.readouterr().out)["files"]) == ["a.onnx"]
    assert mmrewrite.load(tmp_path / "out")(torch.zeros(5, 3)).shape == (5, 3)
    assert main([*command, "--input", "2x3"]) != 0
    assert "Remove --input" in "".join(capsys.readouterr())
