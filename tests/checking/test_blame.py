"""A refusal says which stage, rule, submodule and line are behind it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import mmrewrite
from mmrewrite import FUNCTION_REWRITERS, SYMBOLICS_REGISTER, ExportError, MismatchError
from mmrewrite.backends import onnx_files
from mmrewrite.backends.base import register_backend
from mmrewrite.checking.bisection import guilty
from mmrewrite.core.catalog import BACKENDS
from mmrewrite.onnx import exporter as onnx_exporter

pytestmark = pytest.mark.usefixtures("no_rules")


class Inner(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x)


def around(call):
    return nn.Sequential(nn.Linear(4, 4), Inner(call), nn.Linear(4, 2))


def mismatch(deploy, model, **options):
    with pytest.raises(MismatchError) as caught:
        deploy(model, torch.randn(3, 4), **options)
    return caught.value


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.permutations("abcdefghijk"), st.lists(st.integers(1, 3), min_size=1, max_size=3))
def test_bisection_finds_each_set_of_rules_that_fails_together(order, sizes):
    names = iter("abcdefghijk")
    faults = [frozenset(next(names) for _ in range(size)) for size in sizes]
    found = guilty(order, lambda enabled: any(fault <= enabled for fault in faults))
    assert set(map(frozenset, found)) == set(faults)


def test_two_wrong_rules_and_not_the_sound_one_that_calls_one_of_them(deploy):
    @FUNCTION_REWRITERS.register_rewriter("torch.tanh")
    def sound(rewriter, x):
        return 2 * torch.sigmoid(2 * x) - 1

    @FUNCTION_REWRITERS.register_rewriter("torch.sigmoid")
    def rough(rewriter, x):
        return (x / 4 + 0.5).clamp(0, 1)

    @FUNCTION_REWRITERS.register_rewriter("torch.cos")
    def swapped(rewriter, x):
        return x.sin()

    error = mismatch(deploy, around(lambda x: torch.tanh(x) + torch.cos(x)))
    assert sorted(error.culprits) == ["rough", "swapped"]


def test_a_rule_that_is_right_in_pytorch_and_bakes_a_size_in(deploy):
    @FUNCTION_REWRITERS.register_rewriter("torch.mean")
    def baked(rewriter, x, dim):
        return x.sum(dim) / int(x.shape[dim])

    error = mismatch(deploy, around(lambda x: torch.mean(x, 0)), dynamic_axes=[{0: "n"}])
    assert (error.stage, error.culprits) == ("rules", ["baked"])


@pytest.mark.parametrize("operator", ["tanh", "special_bessel_j0"])
def test_a_wrong_symbolic_whether_or_not_stock_has_one(deploy, operator):
    @SYMBOLICS_REGISTER.register_symbolic("cos", is_pytorch=True)
    def sound(symbolic_wrapper, g, x):
        return g.op("Cos", x)

    @SYMBOLICS_REGISTER.register_symbolic(operator, is_pytorch=True)
    def wrong(symbolic_wrapper, g, x):
        return g.op("Sigmoid", x)

    error = mismatch(deploy, around(lambda x: getattr(torch.ops.aten, operator)(x.cos())))
    assert (error.stage, error.culprits) == ("rules", ["wrong"])


def test_capture_names_the_submodule_and_one_command_shows_it_again(deploy):
    model = around(lambda x: x * 2 if torch.compiler.is_exporting() else x * 3)
    error = mismatch(deploy, model)
    assert (error.stage, error.culprits) == ("capture", [])
    assert "submodule 1 (Inner)" in str(error) and "is_exporting" in str(error)
    assert f"mmrewrite check {error.evidence}" in str(error)
    with pytest.raises(MismatchError):
        mmrewrite.check(model, error.evidence)
    with pytest.raises(ExportError, match="failed its check"):
        mmrewrite.load(error.evidence)


@pytest.mark.parametrize("inline_bytes", [0, 2**20])
def test_conversion_names_the_operator(deploy, monkeypatch, inline_bytes):
    monkeypatch.setattr(onnx_files, "INLINE_BYTES", inline_bytes)
    stock = onnx_exporter.registry_for

    def with_a_fault(lowering, *args):
        sine = onnx_exporter.stock_translation(torch.ops.aten.sin.default, None)
        lowering.translations[torch.ops.aten.tanh.default] = sine
        return stock(lowering, *args)

    monkeypatch.setattr(onnx_exporter, "registry_for", with_a_fault)
    model = around(lambda x: x.tanh() + 1).extend([nn.Linear(2, 500), nn.Linear(500, 2)])
    error = mismatch(deploy, model)
    assert (error.stage, error.culprits) == ("conversion", [])
    assert "aten.tanh" in str(error) and "in submodule 1: " in str(error)
    assert "x.tanh() + 1" in str(error)


def test_all_unsupported_operators_are_listed_with_a_rule_to_start_from(deploy):
    def special(x):
        y = torch.special.bessel_j0(x)
        return torch.special.airy_ai(y)

    with pytest.raises(ExportError) as caught:
        deploy(around(special), torch.randn(3, 4))
    text = str(caught.value)
    assert "in submodule 1: y = torch.special.bessel_j0(x)" in text
    assert "return torch.special.airy_ai(y)" in text and len(text.splitlines()) < 16
    assert 'register_symbolic("aten::special_airy_ai")' in text


def test_a_branch_on_data_is_refused_with_its_line_and_no_noise(deploy, capfd):
    with pytest.raises(ExportError, match=r"in submodule 1: .*x\.sum\(\) > 0"):
        deploy(around(lambda x: x if x.sum() > 0 else -x), torch.randn(3, 4))
    assert capfd.readouterr() == ("", "")


FAULTY = """
import os, time
from mmrewrite.backends.onnxruntime.backend import OnnxRuntime

class Crashes(OnnxRuntime):
    def open(self, *args):
        return lambda arrays: os.abort()

class Hangs(OnnxRuntime):
    def open(self, *args):
        return lambda arrays: time.sleep(999)

class Miscalculates(OnnxRuntime):
    def open(self, *args):
        session = super().open(*args)
        return lambda arrays: [array + 1 for array in session(arrays)]
"""


@pytest.mark.parametrize(
    "kind, message",
    [("Crashes", r"crashed \(Abort"), ("Hangs", "no answer in 1 s"), ("Miscalculates", "differs")],
)
def test_a_faulty_runtime(deploy, tmp_path, monkeypatch, kind, message):
    (tmp_path / "faulty_runtimes.py").write_text(FAULTY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("mmrewrite.checking.runtime_process.RUN_SECONDS", 1.0)
    monkeypatch.setattr("mmrewrite.checking.runtime_process.SLOWER", 0)
    monkeypatch.setitem(BACKENDS, "faulty", None)
    register_backend("faulty", "onnx", f"faulty_runtimes.{kind}")
    with pytest.raises(MismatchError, match=message) as caught:
        deploy(nn.ReLU(), torch.rand(3), backend="faulty")
    assert caught.value.stage == "runtime" and not (tmp_path / "out").exists()


def test_check_names_the_rule_behind_a_users_own_export(tmp_path):
    @FUNCTION_REWRITERS.register_rewriter("torch.tanh")
    def hard(rewriter, x):
        return x.clamp(-1, 1)

    model, path, args = nn.Tanh().eval(), tmp_path / "mine.onnx", (torch.rand(3),)
    with mmrewrite.RewriterContext():
        torch.onnx.export(model, args, path, dynamo=False)
    with pytest.raises(MismatchError) as caught:
        mmrewrite.check(model, path, args)
    assert caught.value.culprits == ["hard"]
    torch.onnx.export(nn.Sigmoid(), args, path, dynamo=False)
    with pytest.raises(MismatchError) as caught:
        mmrewrite.check(model, path, args)
    assert caught.value.culprits == []


def test_check_takes_a_stock_file_and_a_work_directory(deploy, tmp_path):
    class Branches(nn.Module):
        def forward(self, unread, x):
            return x + 1 if x.shape[0] > 500 else x * 2

    path, args = tmp_path / "mine.onnx", (torch.ones(7, 7), torch.rand(3))
    names = {"input_names": ["a", "b"], "dynamo": False}
    torch.onnx.export(Branches(), args, path, **names)
    assert mmrewrite.check(Branches(), path, args).status == "passed"
    torch.onnx.export(Branches(), args, path, dynamic_axes={"b": {0: "n"}}, **names)
    with pytest.raises(MismatchError, match=r"x\.shape\[0\] > 500"):
        mmrewrite.check(Branches(), path, args)
    model = nn.Linear(2, 2)
    folder = deploy(model, torch.rand(1, 2), dynamic_axes=[{0: "batch"}]).work_dir
    assert mmrewrite.check(model, folder).status == "passed"
    with pytest.raises(MismatchError):
        mmrewrite.check(nn.Linear(2, 2), folder, (torch.rand(4, 2),))
