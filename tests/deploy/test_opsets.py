"""A file has the config's opset, or else the lowest above it that works."""

import json

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import mmrewrite
from mmrewrite import SYMBOLICS_REGISTER

pytestmark = pytest.mark.filterwarnings("error:.*has opset")

IMAGES = [{0: "batch", 2: "height", 3: "width"}]


def config(opset, **rewrite_config):
    return {"onnx_config": {"opset_version": opset}, "rewrite_config": rewrite_config}


def opset_of(result):
    """The file's, which the report and the manifest must have too."""
    onnx.checker.check_model(model := onnx.load(result.files[0]), full_check=True)
    opset = next(each.version for each in model.opset_import if not each.domain)
    for name in ("manifest.json", "report.json"):
        assert json.loads((result.work_dir / name).read_text())["parts"][0]["opset"] == opset
    return opset


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.GroupNorm(2, 4), nn.GELU())

    def forward(self, x):
        y = self.body(x)
        y = y.softmax(1) if x.mean() > 0 else y - y.mean((2, 3), keepdim=True)
        return functional.interpolate(y, x.shape[2:], mode="bilinear").flatten(2)


def test_a_model_with_a_branch_comes_out_at_opset_11(deploy):
    result = deploy(
        model := Segmenter(), torch.rand(2, 3, 8, 10), cfg=config(11), dynamic_axes=IMAGES
    )
    assert (opset_of(result), onnx.load(result.files[0]).ir_version) == (11, 6)
    x = -torch.rand(1, 3, 13, 6)
    torch.testing.assert_close(mmrewrite.load(result.work_dir)(x), model(x))


def warp(x, grid):
    return functional.grid_sample(x, grid, align_corners=False)


@pytest.mark.parametrize(("wanted", "rank", "needed"), [(11, 2, 16), (11, 3, 20), (19, 3, 20)])
def test_an_operator_that_needs_a_higher_opset_is_named(deploy, capfd, wanted, rank, needed):
    inputs = torch.randn(1, 2, *[4] * rank), torch.randn(1, *[3] * rank, rank)
    words = rf"(?s)needs opset {needed} for its GridSample.*functional\.grid_sample"
    with pytest.warns(UserWarning, match=words):
        result = deploy(warp, *inputs, cfg=config(wanted), check=wanted == 19)
    assert (opset_of(result), capfd.readouterr().out) == (needed, "")
    with pytest.raises(mmrewrite.ExportError, match=words):
        deploy(warp, *inputs, cfg=config(wanted, strict=True))


def test_openvino_has_no_opset_to_miss(deploy):
    pytest.importorskip("openvino")
    inputs, cfg = (torch.randn(1, 2, 4, 4), torch.randn(1, 3, 3, 2)), config(11, strict=True)
    assert (
        deploy(warp, *inputs, cfg=cfg, backend="openvino", check=False).report.parts[0].opset
        is None
    )


def test_a_symbolic_gets_the_opset_that_it_was_written_for(deploy, no_rules):
    @SYMBOLICS_REGISTER.register_symbolic("tanh", is_pytorch=True)
    def tanh(rewriter, g, x):
        assert g.opset in (11, 18)
        return g.op("Softmax", x, axis_i=1)  # over all the later axes, until opset 13

    result = deploy(lambda x: x.tanh(), x := torch.randn(2, 3, 4), cfg=config(11), check=False)
    assert opset_of(result) == 11
    expected = x.flatten(1).softmax(1).view_as(x)
    torch.testing.assert_close(mmrewrite.load(result.work_dir)(x), expected)


def test_the_tracer_serves_an_opset_below_11(deploy):
    assert opset_of(deploy(nn.Conv2d(1, 2, 3), torch.randn(1, 1, 5, 5), cfg=config(9))) == 9


def test_a_wrong_traced_file_gives_way_to_a_higher_opset(deploy):
    def totals(x):
        return x.new_zeros(2, 3).scatter_add(0, (x > 0).long(), x)

    with pytest.warns(UserWarning, match="needs opset 16 for its Scatter"):
        result = deploy(totals, torch.randn(5, 3), cfg=config(11))
    assert (opset_of(result), result.report.status) == (16, "passed")
