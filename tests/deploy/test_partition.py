"""Each part is a file of its own that gives the original's values at the cut."""

import json
import zlib

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from mmrewrite import (
    FUNCTION_REWRITERS,
    MODULE_REWRITERS,
    Axis,
    ConfigError,
    ExportError,
    MismatchError,
    RuleError,
    export,
    load,
    mark,
)
from mmrewrite.cli.main import main

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
OTHER = torch.randn(3, 3, 12, 20, generator=torch.Generator().manual_seed(1))
AXES = [{0: "batch", 2: Axis("height", min=4, multiple_of=4), 3: Axis("width", min=4)}]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.act = nn.Conv2d(4, 4, 1), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.act(self.conv(x) + x)


class Detector(nn.Module):
    """Its first and last steps can't be exported."""

    def __init__(self):
        super().__init__()
        self.prepare = Prepare()
        self.stem, self.block, self.head = nn.Conv2d(3, 4, 2, 2), Residual(), nn.Linear(4, 2)

    def forward(self, images):
        batch = images.shape[0]
        features = self.block(self.stem(self.prepare(images)))
        scores, _ = self.predict(features.reshape(batch, 4, -1))
        self.predict(features.flatten(2) * 2)
        return torch.from_numpy(scores.detach().numpy().round())

    @mark("predict", inputs=["features"], outputs=["scores", "pooled"])
    def predict(self, features, scale=1.5):
        pooled = features.mean(2)
        return self.head(pooled) * scale, pooled


class Prepare(nn.Module):
    def forward(self, images):
        return torch.from_numpy(images.numpy() * 2)


def cut(model, work_dir, *parts, args=(X,), **options):
    cfg = {"partition_config": {"apply_marks": True, "partition_cfg": list(parts)}}
    return export(model, args, work_dir=work_dir, cfg=cfg, **options)


def names_in(path):
    graph = onnx.load(path).graph
    return [item.name for item in graph.input], [item.name for item in graph.output]


def test_parts_chain_and_keep_their_dynamic_axes(tmp_path):
    model = Detector().eval()
    result = cut(
        model,
        tmp_path,
        {"save_file": "body.onnx", "start": "stem", "end": "block", "output_names": ["features"]},
        {"save_file": "top.onnx", "start": "block:output", "end": "predict:output"},
        dynamic_axes=AXES,
    )
    features = load(tmp_path, part="body")(OTHER * 2)
    assert_close(features, model.block(model.stem(OTHER * 2)))
    assert_close(load(tmp_path, part="top")(features), model.predict(features.flatten(2)))
    assert names_in(tmp_path / "body.onnx") == (["input"], ["features"])
    assert names_in(tmp_path / "top.onnx") == (["block"], ["scores", "pooled"])
    top = onnx.load(tmp_path / "top.onnx").graph
    assert top.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert not {"Conv", "Identity"} & {node.op_type for node in top.node}
    assert not any("conv" in item.name for item in top.initializer)
    assert not (tmp_path / "end2end.onnx").exists() and result.report.status == "passed"
    assert all("forward" not in vars(module) for module in model.modules())
    with pytest.raises(ExportError, match="multiple_of=2"):
        load(tmp_path, part="top")(torch.ones(1, 4, 3, 3))


def test_a_later_call_of_a_mark_with_the_configs_own_axes(tmp_path):
    model = Detector().eval()
    axes = {"features": {0: "n", 2: "pixels"}, "scores": {0: "n"}}
    cut(
        model,
        tmp_path,
        {"start": "predict[1]:input", "end": "predict[1]:output", "dynamic_axes": axes},
    )
    features = torch.randn(5, 4, 7)
    assert_close(load(tmp_path)(features=features), model.predict(features))


def test_every_use_of_a_value_is_cut_and_a_part_may_have_several_ends(tmp_path):
    model = Detector().eval()
    cut(model, tmp_path, {"start": "block.conv:input", "end": ["block.act:input", "block:output"]})
    x = torch.randn(2, 4, 4, 4)
    assert_close(load(tmp_path)(x), (model.block.conv(x) + x, model.block(x)))


def test_a_value_that_goes_round_the_start_is_named_with_its_line(tmp_path):
    model, line = Detector().eval(), Residual.forward.__code__.co_firstlineno + 1
    with pytest.raises(ExportError, match=rf"test_partition.py:{line} uses .* stem:output"):
        cut(model, tmp_path, {"start": "block.conv:output", "end": "block"})
    assert not list(tmp_path.iterdir())
    cut(model, tmp_path, {"start": ["block.conv:output", "stem:output"], "end": "block"})
    a, b = torch.randn(2, 2, 4, 4, 4)
    assert_close(load(tmp_path)(a, b), (a + b).relu())


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Conv2d(3, 2, 2, 2)

    def forward(self, x):
        return F.interpolate(self.body(x), x.shape[-2:])


def test_a_size_that_goes_round_the_start_is_refused(tmp_path):
    with pytest.raises(ExportError, match="needs more than what is at its start"):
        cut(Segmenter(), tmp_path, {"start": "body:output"}, dynamic_axes=AXES)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"end": "blok"}, "nearest are 'block'"),
        ({"end": "predikt:output"}, "nearest are 'predict'"),
        ({"end": "conv"}, "nearest are 'block.conv'"),
        ({"end": "predict[2]:output"}, "from 0 to 1"),
        ({"end": "block:outptu"}, "name:input"),
        ({"start": "head", "end": "stem"}, "not past its start"),
        ({"ends": "stem"}, "Did you mean 'end'"),
        ({"end": "stem", "save_file": "../x.onnx"}, "not directly inside"),
    ],
)
def test_a_wrong_config_says_what_is_wrong(tmp_path, part, message):
    with pytest.raises(ConfigError, match=message):
        cut(Detector(), tmp_path, part)


def test_marks_leave_no_trace_and_apply_marks_can_be_off(tmp_path):
    class Marked(nn.Module):
        @mark("secret_name", outputs="secret_output")
        def forward(self, x):
            return x.relu()

    cfg = {"partition_config": {"apply_marks": False, "partition_cfg": [{"end": "anything"}]}}
    export(Marked(), (X,), work_dir=tmp_path, cfg=cfg)
    graph = onnx.load(tmp_path / "end2end.onnx").graph
    assert [node.op_type for node in graph.node] == ["Relu"] and graph.output[0].name == "output"
    with pytest.raises(RuleError, match="needs a name"):
        mark(Marked.forward)


@pytest.mark.usefixtures("no_rules")
def test_a_mark_in_a_rule(tmp_path):
    offset = 0

    @FUNCTION_REWRITERS.register_rewriter(Residual.forward)
    @mark("residual", inputs="feature", outputs="sum")
    def marked(rewriter, self, x):
        return rewriter.origin_func(self, x) + offset

    model, part = (
        nn.Sequential(nn.Conv2d(3, 4, 1), Residual()),
        {"start": "residual", "end": "residual"},
    )
    cut(model, tmp_path, part)
    x = torch.randn(2, 4, 8, 8)
    assert_close(load(tmp_path)(feature=x), model[1](x))
    offset = 1
    with pytest.raises(MismatchError) as caught:
        cut(model, tmp_path, part)
    assert caught.value.culprits == ["marked"]


@pytest.mark.usefixtures("no_rules")
def test_a_wrong_rule_inside_a_part_is_blamed(tmp_path):
    @MODULE_REWRITERS.register_rewrite_module(Residual)
    class Wrong(nn.Module):
        def __init__(self, module, cfg):
            super().__init__()
            self.module = module

        def forward(self, x):
            return self.module(x * 2)

    with pytest.raises(MismatchError) as caught:
        cut(Detector(), tmp_path, {"start": "stem", "end": "block.conv"})
    assert caught.value.culprits == ["Wrong"]


def test_the_graph_command_lists_the_cuts(capsys):
    model = ["graph", "--model", f"{__file__}:Detector", "--input", "2x3x8x8"]
    assert not main([*model, "--json", "--depth", "1"])
    cuts = json.loads(capsys.readouterr().out)["cuts"]
    assert [row["name"] for row in cuts] == ["prepare", "stem", "block", "predict[0]", "predict[1]"]
    assert cuts[1]["output"] == {"output": "float32[2, 4, 4, 4]"}
    assert not main([*model, "--depth", "2"])
    assert "block.conv" in capsys.readouterr().out
    assert main(["graph", "blok", *model[1:]])
    assert "nearest are 'block'" in capsys.readouterr().err


class WithTail(nn.Module):
    def __init__(self, is_early=False):
        super().__init__()
        self.body, self.is_early = nn.Sequential(nn.Linear(4, 8), nn.ReLU()), is_early
        self.heads = nn.ModuleList([nn.Linear(8, 2), nn.Linear(8, 3)])

    def forward(self, x):
        x = self.outside(x) if self.is_early else x
        features = self.body(x)
        first, second = (head(features * 2) for head in self.heads)
        return self.outside(first), second

    def outside(self, x):
        return x * zlib.crc32(x.detach().numpy())


def test_a_refused_tail_comes_with_the_cut_before_it(deploy, tmp_path):
    model, x = WithTail(), torch.rand(1, 4)
    with pytest.raises(ExportError) as caught:
        deploy(model, x)
    deploy(model, x, cfg=eval(f"dict({str(caught.value).splitlines()[-1]})"))
    expected = [head(model.body(x) * 2) for head in model.heads]
    torch.testing.assert_close(list(load(tmp_path / "out")(x)), expected)
    with pytest.raises(ExportError) as caught:
        deploy(WithTail(is_early=True), x)
    assert "partition_config" not in str(caught.value)
