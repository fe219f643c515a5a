"""What is done without a GPU. The contract suite builds an engine where there is one."""

import shlex
import sys
from unittest import mock

import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

import mmrewrite
from mmrewrite.backends.tensorrt import backend
from mmrewrite.testing import assert_fired

pytestmark = pytest.mark.filterwarnings("ignore:Part of the check could not run")


def export(model, args, folder, rest=(), **settings):
    cfg = {"backend_config": {"type": "tensorrt", "build_engine": False, **settings}, **dict(rest)}
    return mmrewrite.export(model, args, work_dir=folder, cfg=cfg)


def test_the_engine_is_reported_as_not_built_with_a_line_that_builds_it(tmp_path):
    shapes = {"min_shape": [1, 4], "opt_shape": [6, 4], "max_shape": [8, 4]}
    result = export(
        nn.Linear(4, 3),
        (torch.randn(2, 4),),
        tmp_path,
        {"onnx_config": {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}},
        common_config={"max_workspace_size": 1 << 30},
        model_inputs=[{"input_shapes": {"x": shapes}}],
    )
    assert result.report.status == "not run"
    assert "engine: not built" in " ".join(result.report.not_run)
    line = next(note for note in result.report.notes if "trtexec" in note).partition(": ")[2]
    assert shlex.split(line) == [
        *("trtexec", "--onnx=end2end.onnx", "--saveEngine=end2end.engine", "--stronglyTyped"),
        *("--noTF32", "--minShapes=x:1x4", "--optShapes=x:6x4", "--maxShapes=x:8x4"),
        "--memPoolSize=workspace:1024M",
    ]


@pytest.mark.skipif(torch.cuda.is_available(), reason="an engine may be possible here")
def test_an_engine_that_is_demanded_and_impossible_is_refused(tmp_path):
    with pytest.raises(mmrewrite.ConfigError, match="build_engine is on"):
        export(nn.ReLU(), (torch.randn(2),), tmp_path, build_engine=True)


def test_what_tensorrt_does_not_document_is_refused_all_at_once(tmp_path):
    def model(x, flags):
        y = nn.functional.interpolate(x, scale_factor=2.0, mode="bilinear", antialias=True)
        return y, flags & 3

    with pytest.raises(mmrewrite.ExportError) as caught:
        export(model, (torch.randn(1, 1, 4, 4), torch.arange(4)), tmp_path)
    for expected in ("Resize with antialias=1", "BitwiseAnd", "flags & 3"):
        assert expected in str(caught.value)


def test_a_large_topk_is_taken_in_pieces_and_stays_exact(tmp_path):
    def model(x):
        return *x.topk(4000), x.topk(5, sorted=False).values.sum()

    assert_fired(export(model, (torch.randn(4100),), tmp_path), "topk_in_pieces")
    x = torch.randn(4100)
    x[:600] = -torch.inf
    values, indices, total = mmrewrite.load(tmp_path)(x)
    assert torch.equal(values, model(x)[0])
    assert torch.equal(x[indices], values)
    assert len(indices.unique()) == 4000
    torch.testing.assert_close(total, model(x)[2])


def test_integer_and_boolean_operators_are_cast_to_documented_dtypes(tmp_path):
    def model(ids):
        return ids.cumsum(0), (ids > 2).nonzero(), (ids > 1) == (ids < 4)

    assert_fired(export(model, (torch.arange(6),), tmp_path), "documented_dtypes")
    ids = torch.tensor([9, -3, 0, 2, 70000, 3])
    torch.testing.assert_close(mmrewrite.load(tmp_path)(ids), model(ids))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_running_sums_of_large_integers_are_exact(tmp_path, dtype):
    def model(ids):
        return ids.cumsum(0, dtype=dtype)

    result = export(model, (torch.arange(6, dtype=dtype),), tmp_path)
    assert_fired(result, "integer_sums_by_digits")
    top = torch.iinfo(dtype).max
    ids = torch.tensor([top, -top, 0, -257, 2**24 + 1, 255], dtype=dtype)
    assert torch.equal(mmrewrite.load(tmp_path)(ids), model(ids))


def test_int8_is_symmetric(tmp_path):
    torch.manual_seed(0)
    data = [(torch.rand(4, 16),) for _ in range(4)]
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
    export(model, data[0], tmp_path, {"calib_config": {"data": data}}, precision="int8")
    graph = onnx.load(tmp_path / "end2end.onnx").graph
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    zeros = [constants[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert zeros
    assert all(zero.dtype == "int8" and not zero.any() for zero in zeros)


def nodes(folder):
    return list(ir.load(folder / "end2end.onnx").graph)


@pytest.mark.slow
def test_cubic_resizing(tmp_path):
    model, x = nn.Upsample(scale_factor=2.0, mode="bicubic"), torch.randn(1, 1, 4, 5)
    export(model, (torch.randn_like(x),), tmp_path)
    assert [node.attributes.get_string("mode") for node in nodes(tmp_path)] == ["cubic"]
    torch.testing.assert_close(mmrewrite.load(tmp_path)(x), model(x))
    assert not list(tmp_path.glob("*.cpu.onnx"))


@pytest.mark.parametrize("inline_bytes", [2**20, pytest.param(0, marks=pytest.mark.slow)])
def test_bfloat16_stays_so_in_the_file_and_is_checked(tmp_path, monkeypatch, inline_bytes):
    monkeypatch.setattr("mmrewrite.backends.onnx_files.INLINE_BYTES", inline_bytes)
    model = nn.Sequential(nn.Conv2d(2, 16, 3), nn.SiLU()).bfloat16()
    x = torch.randn(1, 2, 5, 5).bfloat16()
    export(model, (torch.randn_like(x),), tmp_path)
    kinds = {n.outputs[0].dtype for n in nodes(tmp_path) if n.op_type != "Cast"}
    assert kinds == {ir.DataType.BFLOAT16}
    torch.testing.assert_close(mmrewrite.load(tmp_path)(x), model(x), atol=2e-2, rtol=2e-2)


def halves_fit(x):
    return torch.cat([x, nn.functional.avg_pool1d(x, 14).repeat_interleave(14, -1)])


@pytest.mark.parametrize(
    ("model", "shape", "least"),
    [
        (nn.Conv2d(1, 1, (3, 45)), (2, 1, 50, 100), "1x1x3x45"),
        (lambda x: x + x.mT * nn.functional.max_pool2d(x, 5).sum(), (2, 1, 9, 9), "1x1x5x5"),
        pytest.param(halves_fit, (2, 1, 56), "1x1x14", marks=pytest.mark.slow),
    ],
)
def test_a_profile_starts_at_sizes_that_the_model_accepts(tmp_path, model, shape, least):
    axes = [{n: mmrewrite.Axis(f"axis{n}", max=200) for n in range(len(shape)) if n != 1}]
    cfg = {"backend_config": {"type": "tensorrt", "build_engine": False}}
    result = mmrewrite.export(
        model, (torch.randn(shape),), work_dir=tmp_path, cfg=cfg, dynamic_axes=axes, check=False
    )
    notes = " ".join(result.report.notes)
    assert f":{least} --optShapes" in notes
    assert "The profile starts at" in notes


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.SiLU(), nn.MaxPool2d(2), nn.GELU())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(4, 4)

    def forward(self, x, mask):
        x = self.stem(x)
        x = nn.functional.interpolate(x * self.gate(x), scale_factor=2.0)
        q, k, v = self.qkv(x.flatten(2).mT).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        attend = nn.functional.scaled_dot_product_attention
        return self.out(attend(q, k, v, mask) + attend(q, k, v, is_causal=True))


def test_fp16_has_no_casts_round_pooling_activations_and_attention(tmp_path):
    model, x, mask = Block(), torch.randn(1, 3, 6, 6), torch.rand(16, 16) > 0.5
    result = export(model, (torch.randn_like(x), ~mask), tmp_path, precision="fp16")
    assert_fired(result, "mask_with_infinity")
    onnx.checker.check_model(tmp_path / "end2end.onnx", full_check=True)
    single = [n.op_type for n in nodes(tmp_path) if n.outputs[0].dtype == ir.DataType.FLOAT]
    assert set(single) == {"Cast"}
    assert len(single) <= 2  # the output, and the flags of rows that attend
    mask[3] = False
    torch.testing.assert_close(mmrewrite.load(tmp_path)(x, mask), model(x, mask), atol=2e-3, rtol=0)


@pytest.mark.slow
def test_attention_scores_that_overflow_are_kept_in_float32(tmp_path, monkeypatch):
    monkeypatch.setenv("MMREWRITE_SEARCH_TIMEOUT", "1")
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    nn.init.constant_(layer.bias, 300)

    def model(x):
        y = layer(x)
        return (y @ y.T).softmax(-1).sum(-1)

    with pytest.raises(mmrewrite.MismatchError):
        export(model, (x,), tmp_path, precision="fp16", half_attention=True)
    assert "half_attention=False" in repr(export(model, (x,), tmp_path, precision="fp16").report)
    torch.testing.assert_close(mmrewrite.load(tmp_path)(-x), model(-x))


@pytest.fixture
def engine(monkeypatch):
    """A mock takes TensorRT's place: this shows what is opened, not that an engine runs."""

    def build(name, function, folder, files, *_):
        (folder / files[1]).write_bytes(b"native code")

    module = mock.Mock()
    monkeypatch.setitem(sys.modules, "mmrewrite.backends.tensorrt.engine", module)
    monkeypatch.setattr(backend, "_why_no_engine", lambda: None)
    monkeypatch.setattr(backend, "call_converter", build)
    return module.Engine


def test_an_engine_opens_only_when_trusted_and_else_its_onnx_file_is_run(tmp_path, engine):
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    mmrewrite.export(model, (x * 0,), work_dir=tmp_path, backend="tensorrt", check=False)
    with pytest.warns(UserWarning, match="end2end.onnx is run in its place.*trust_code"):
        torch.testing.assert_close(mmrewrite.load(tmp_path)(x), model(x))
    with pytest.raises(mmrewrite.ExportError, match="trust_code"):
        mmrewrite.check(model, tmp_path)  # a check of the ONNX file would not be the engine's
    assert not engine.called
    mmrewrite.load(tmp_path, trust_code=True)
    assert engine.call_args.args[0] == tmp_path / "end2end.engine"


def test_an_engine_with_plugins_has_no_substitute(tmp_path, engine):
    (library := tmp_path / "plugins.so").touch()
    cfg = {"backend_config": {"type": "tensorrt", "custom_op_library": str(library)}}
    mmrewrite.export(nn.ReLU(), (torch.ones(2),), work_dir=tmp_path / "out", cfg=cfg, check=False)
    with pytest.raises(mmrewrite.ExportError, match="trust_code"):
        mmrewrite.load(tmp_path / "out")
    assert not engine.called
