"""The file's inputs and outputs, and how load() gives the model's own interface back."""

import collections
import dataclasses
import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mmrewrite
from mmrewrite import Axis, ConfigError, ExportError, Inputs

pytestmark = pytest.mark.usefixtures("no_rules")
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True)
class Batch:
    image: torch.Tensor
    extras: list


class Cache:
    def __init__(self, keys):
        self.keys, self.length, self.dtype = keys, keys.shape[0], keys.dtype


class Nested(nn.Module):
    def forward(self, batch, unread, scale=1.0, *, mask=None, mode="sum"):
        x = batch.image * scale + batch.extras[0]["shift"]
        x = x.masked_fill(mask, 0)
        return {
            "x": x,
            "pair": Pair(x.min(), x.max()),
            "rest": [None, mode, len(batch.extras), x.shape[0], Cache(x), unread],
        }


def names(result):
    graph = onnx.load(result.files[0]).graph
    return [value.name for value in graph.input], [value.name for value in graph.output]


def nested_inputs(rows):
    batch = Batch(torch.randn(rows, 3), [{"shift": torch.randn(3)}])
    return Inputs((batch, torch.ones(1), 2.0), {"mask": torch.rand(rows, 3) > 0.5})


def test_nested_inputs_and_outputs(tmp_path):
    example, other = nested_inputs(1), nested_inputs(6)
    axes = {"batch.image": {0: "rows"}, "mask": {-2: "rows"}}
    result = mmrewrite.export(
        Nested(), example.args, example.kwargs, work_dir=tmp_path, dynamic_axes=axes
    )
    assert names(result) == (
        ["batch.image", "batch.extras.0.shift", "unread", "mask"],
        ["x", "pair.low", "pair.high", "rest.2", "rest.3", "rest.4.keys", "rest.5"],
    )
    assert __file__.encode() not in result.files[0].read_bytes()
    runner, expected = mmrewrite.load(tmp_path), Nested()(*other.args, **other.kwargs)
    actual = runner(batch=other.args[0], unread=np.ones(1, "f"), mask=other.kwargs["mask"].numpy())
    assert_close(actual["x"], expected["x"])
    assert_close(actual["pair"].high, expected["pair"].high)
    assert actual["rest"][:4] == [None, "sum", 1, 6]
    assert (actual["rest"][4].keys.shape, actual["rest"][4].dtype) == ((6, 3), torch.float32)
    for change, message in [
        ({"mode": "max"}, "mode was fixed at 'sum'"),
        ({"maks": None}, "Did you mean 'mask'"),
        ({"mask": torch.ones(5, 3, dtype=torch.bool)}, r"takes \[rows=6, 3\]"),
        ({"mask": torch.ones(6, 3)}, "must be torch.bool"),
    ]:
        with pytest.raises(ExportError, match=message):
            runner(*other.args, **{**other.kwargs, **change})
    with pytest.raises(ExportError, match=r"scale was fixed at 2\.0"):
        runner(*other.args[:2], 3.0, **other.kwargs)


def test_names_from_varargs_the_config_and_clashes(deploy):
    x = torch.rand(2)
    assert names(deploy(lambda *tensors: [{"boxes": tensors[0] + tensors[1]}], x, x)) == (
        ["tensors.0", "tensors.1"],
        ["output.0.boxes"],
    )
    assert names(deploy(lambda output: output, x)) == (["output"], ["output_1"])
    cfg = {"onnx_config": {"input_names": ["add"], "output_names": ["mul"]}}
    assert names(deploy(lambda x: (x * 3 + 1, x), x, cfg=cfg)) == (["add"], ["mul", "output.1"])


@pytest.mark.parametrize("dtype", [torch.complex64, torch.bfloat16, torch.float16, torch.int32])
def test_dtypes_come_back(deploy, dtype):
    def call(x):
        return x + x if dtype is not torch.bfloat16 else (x.float() * 2).bfloat16()

    x = (torch.randn(2, 3, dtype=torch.complex64 if dtype.is_complex else None) * 9).to(dtype)
    assert_close(mmrewrite.load(deploy(call, x).work_dir)(x), x + x)


def test_a_declared_range_is_recorded_and_enforced(deploy):
    result = deploy(nn.ReLU(), torch.rand(8), dynamic_axes=[{0: Axis("n", 4, 16, multiple_of=4)}])
    manifest = json.loads((result.work_dir / "manifest.json").read_text())
    assert manifest["parts"][0]["signature"]["axes"]["n"]["max"] == 16
    assert {probe.sizes["n"] for probe in result.report.check.probes} == {4, 8, 12, 16}
    for size in (0, 6, 20):
        with pytest.raises(ExportError, match=f"n={size} is outside"):
            mmrewrite.load(result.work_dir)(torch.rand(size))


def shapes(**bounds):
    return {"backend_config": {"model_inputs": [{"input_shapes": {"input": bounds}}]}}


def test_the_configs_shapes_are_probed(deploy):
    cfg = shapes(min_shape=[2, 3], opt_shape=[40, 3], max_shape=[99, 3])
    result = deploy(nn.ReLU(), torch.rand(5, 3), dynamic_axes=[{0: "n"}], cfg=cfg)
    sizes = [probe.sizes["n"] for probe in result.report.check.probes]
    assert {2, 40, 99} <= set(sizes) and min(sizes) == 2


@pytest.mark.parametrize(
    "options, message",
    [
        ({"dynamic_axes": [{2: "n"}]}, "has 2 axes"),
        ({"dynamic_axes": {"inptu": {0: "n"}}}, "Did you mean 'input'"),
        ({"dynamic_axes": [{0: "n", 1: "n"}]}, "one size"),
        ({"dynamic_axes": [{0: {"name": "n", "maxx": 3}}]}, "Did you mean 'max'"),
        ({"dynamic_axes": [{0: Axis("n", max=3)}]}, "outside"),
        ({"dynamic_axes": [None, None]}, "one entry for each"),
        ({"cfg": shapes(min_shape=[1, 3], opt_shape=[5, 3], max_shape=[9, 3])}, "contradicts"),
        ({"check_inputs": [(torch.rand(4, 3),)]}, r"check_inputs\[0\]"),
        ({"backend": "onnxruntim"}, "'onnxruntime'"),
    ],
)
def test_bad_options_are_refused_and_nothing_is_written(deploy, tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        deploy(nn.ReLU(), torch.rand(5, 3), **options)
    assert not list(tmp_path.iterdir())


def test_an_old_opset(deploy):
    model, cfg = nn.Conv2d(1, 2, 3), {"onnx_config": {"opset_version": 11}}
    result = deploy(model, torch.rand(1, 1, 5, 5), dynamic_axes=[{0: "n", 2: "h"}], cfg=cfg)
    assert onnx.load(result.files[0]).opset_import[0].version == 11
    x = torch.rand(3, 1, 9, 5)
    assert_close(mmrewrite.load(result.work_dir)(x), model(x))


def test_a_module_rule_for_the_models_own_class(deploy):
    @mmrewrite.MODULE_REWRITERS.register_rewrite_module(nn.Softmax, changes_results=True)
    class Logits(nn.Identity):
        pass

    x = torch.randn(2, 3)
    assert_close(mmrewrite.load(deploy(nn.Softmax(1), x).work_dir)(x), x)


def test_what_a_forward_does_to_the_model_is_undone(deploy):
    class Untidy(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.history = nn.Embedding(4, 3, max_norm=0.1), []
            self.cache = Cache(torch.ones(1))
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, ids):
            self.calls += 1
            self.history.append(ids)
            self.cache.keys = self.last = ids
            with torch.no_grad():
                self.table.weight.clamp_(-0.01, 0.01)
            return ids * 2

    model = Untidy()
    model.table.eval()
    weight, keys = model.table.weight.detach().clone(), model.cache.keys
    seed = torch.get_rng_state()
    deploy(model, torch.tensor([0, 3, 1]))
    assert (model.training, model.table.training, model.calls, model.history) == (
        True,
        False,
        0,
        [],
    )
    assert model.cache.keys is keys and not hasattr(model, "last")
    assert torch.equal(model.table.weight, weight) and torch.equal(torch.get_rng_state(), seed)


@pytest.mark.slow
def test_a_model_over_2_gb(deploy):
    model = nn.Sequential(*(nn.Linear(8192, 8192, bias=False) for _ in range(9)))
    result = deploy(model, torch.randn(1, 8192), dynamic_axes=[{0: "batch"}])
    assert (result.work_dir / "end2end.onnx.data").stat().st_size > 2**31
    x = torch.randn(3, 8192)
    assert_close(mmrewrite.load(result.work_dir)(x), model(x), atol=1e-5, rtol=1e-3)
