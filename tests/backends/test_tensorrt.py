"""What is done without a GPU. The contract suite builds an engine where there is one."""

import shlex
import sys
from unittest import mock

import onnx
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
        y = nn.functional.interpolate(x, scale_factor=2.0, mode="bicubic")
        return y, flags & 3

    with pytest.raises(mmrewrite.ExportError) as caught:
        export(model, (torch.randn(1, 1, 4, 4), torch.arange(4)), tmp_path)
    for expected in ("Resize with mode=cubic", "BitwiseAnd", "flags & 3"):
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
