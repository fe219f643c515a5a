"""What a backend is handed, and what a deployment of several functions shares."""

import dataclasses

import onnx_ir
import pytest
import torch
from torch import nn

import mmrewrite
from mmrewrite import FUNCTION_REWRITERS, ConfigError, ExportError, MismatchError
from mmrewrite.backends.onnxruntime.backend import OnnxRuntime
from mmrewrite.core.catalog import BACKENDS
from mmrewrite.plugins import Artifact, Backend, register_backend
from mmrewrite.testing import isolated_rules


@pytest.fixture
def handed(deploy, monkeypatch):
    """Export to a plugin's backend, and return what its `build` got."""

    def export(model, ir, form=None, **options):
        got = []

        class Plugin(Backend):
            def build(self, captured, folder, options):
                got.append(captured)
                (folder / "file").touch()
                return Artifact(["file"])

            def open(self, folder, artifact, threads=None):
                raise NotImplementedError

        if form:
            Plugin.form = lambda self, signature: form
        monkeypatch.setitem(BACKENDS, "plugin", None)
        register_backend("plugin", ir, Plugin)
        deploy(model, torch.rand(3), backend="plugin", check=False, **options)
        return got[0]

    return export


@pytest.mark.parametrize(
    "ir, opset", [("onnx", None), ("onnx", 15), ("program", None), ("torchscript", None)]
)
def test_a_backend_that_declares_no_form_gets_all_under_the_rules(handed, ir, opset):
    with isolated_rules():
        FUNCTION_REWRITERS.register_rewriter("torch.tanh")(lambda rewriter, x: x.sin())
        cfg = {"onnx_config": {"opset_version": opset}}
        captured = handed(lambda x: torch.tanh(x), ir, cfg=cfg)
    x = torch.rand(3)
    assert [node.op_type for node in captured.onnx().graph] == ["Sin"]
    assert torch.equal(captured.program.module()(x)[0], x.sin())
    assert torch.equal(captured.module(x)[0], x.sin())
    assert [spec.name for spec in captured.signature.outputs] == ["output"]


def test_a_form_that_could_not_be_made_fails_only_when_it_is_read(handed, no_rules):
    captured = handed(lambda x: torch.special.airy_ai(x), "program")
    assert captured.program.graph_signature.user_outputs
    with pytest.raises(ExportError, match="no ONNX translation"):
        captured.onnx()


def test_a_backend_gets_the_form_that_it_declares_and_cannot_change_it(handed):
    captured = handed(nn.ReLU(), "program", "program")
    with pytest.raises(ExportError, match="not captured as onnx, only as program"):
        captured.onnx()
    with pytest.raises(dataclasses.FrozenInstanceError):
        captured.example = ()
    with pytest.raises(ConfigError, match="asks for the form 'onxx'"):
        handed(nn.ReLU(), "onnx", "onxx")


class Twice(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.a, self.b = nn.Linear(256, 256), nn.Linear(256, 256)
        self.b.weight = self.a.weight if tied else self.b.weight

    def forward(self, x):
        return self.b(self.a(x).tanh())


def cut_in_two(deploy, model, **options):
    parts = [{"save_file": f"{n}.onnx", "start": f"{n}:input", "end": f"{n}:output"} for n in "ab"]
    cfg = {"partition_config": {"partition_cfg": parts}}
    return deploy(model, torch.rand(2, 256), cfg=cfg, **options)


@pytest.mark.parametrize("tied", [True, False])
def test_a_weight_that_functions_share_is_stored_once(deploy, tied):
    model, x = Twice(tied), torch.rand(2, 256)
    result = cut_in_two(deploy, model)
    files = [path for path in result.files if path.suffix in (".onnx", ".data")]
    assert [path.name for path in files] == ["a.onnx", *["weights.data"] * tied, "b.onnx"]
    size = sum(path.stat().st_size for path in files)
    assert size < 1.05 * sum(weight.nbytes for weight in model.parameters())
    for name in "ab":
        runner = mmrewrite.load(result.work_dir, part=name)
        torch.testing.assert_close(runner(x), model.get_submodule(name)(x))


def test_a_function_that_a_later_one_overwrote_is_refused(deploy, monkeypatch):
    class Careless(OnnxRuntime):
        build_all = Backend.build_all

        def build(self, captured, folder, options):
            onnx_ir.save(captured.onnx(), folder / "same.onnx")
            return Artifact(["same.onnx"])

    monkeypatch.setitem(BACKENDS, "careless", None)
    register_backend("careless", "onnx", Careless)
    with pytest.raises(MismatchError):
        cut_in_two(deploy, Twice(False), backend="careless")
