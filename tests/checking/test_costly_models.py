"""A model that is costly to run gets fewer probes with a batch, and its faults still show."""

import pytest
import torch
from torch import nn

import mmrewrite
from mmrewrite import FUNCTION_REWRITERS, MismatchError
from mmrewrite.checking import probing
from mmrewrite.checking.reference import Reference
from mmrewrite.checking.runtime import Runtime
from mmrewrite.deploy import verification

pytestmark = pytest.mark.usefixtures("no_rules")

AXES = [{0: "batch", 1: "length"}]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return torch.relu(x) + self.linear(x)


@pytest.fixture(autouse=True)
def costly(monkeypatch):
    monkeypatch.setattr(verification, "COSTLY", 1)
    monkeypatch.setattr("mmrewrite.checking.check.SMALL", 0)


def sizes(report, axis):
    return [probe.sizes[axis] for probe in report.parts[0].check.probes]


def test_every_axis_is_still_probed_at_one_an_odd_and_a_larger_size(deploy):
    report = deploy(Net(), torch.rand(2, 8, 4), dynamic_axes=AXES).report
    for axis, start in (("batch", 2), ("length", 8)):
        assert 1 in sizes(report, axis)
        assert any(size % 2 and size > start for size in sizes(report, axis))
    assert sum(size > 1 for size in sizes(report, "batch")) <= 3
    assert "most probes had batch=1" in report.check.notes[0]


def test_a_strict_export_and_a_later_check_spare_nothing(deploy):
    model, x = Net(), torch.rand(2, 8, 4)
    later = mmrewrite.check(model, deploy(model, x, dynamic_axes=AXES).work_dir)
    strict = deploy(model, x, dynamic_axes=AXES, cfg={"rewrite_config": {"strict": True}}).report
    for report in (later, strict):
        assert sum(size > 1 for size in sizes(report, "batch")) > 4
        assert not report.check.notes


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x,
        lambda x: x.clamp(0, 6),
        lambda x: x.clamp(min=0) * x.shape[0] / 2,
        lambda x: x.clamp(min=0) * x.shape[1] / 8,
        lambda x: x.clamp(min=0) * (torch.arange(x.shape[0]) < 2)[:, None, None],
        lambda x: x.clamp(min=0) * (torch.arange(x.shape[1]) < 12)[:, None],
    ],
    ids=["negative", "large", "batch", "length", "third sample", "far position"],
)
def test_a_wrong_rule_is_still_found_and_named(deploy, wrong):
    @FUNCTION_REWRITERS.register_rewriter("torch.relu")
    def faulty(rewriter, x):
        return wrong(x)

    with pytest.raises(MismatchError) as caught:
        deploy(Net(), torch.rand(2, 8, 4), dynamic_axes=AXES)
    assert [name.rpartition(".")[2] for name in caught.value.culprits] == ["faulty"]


@pytest.mark.parametrize(("limit", "pytorch_first"), [(probing.WAITING_BYTES, True), (0, False)])
def test_pytorch_runs_first_unless_its_results_are_too_large(
    deploy, monkeypatch, limit, pytorch_first
):
    calls = []

    def record(kind):
        run = kind.run
        monkeypatch.setattr(kind, "run", lambda *a, **k: calls.append(kind) or run(*a, **k))

    record(Reference)
    record(Runtime)
    monkeypatch.setattr(probing, "WAITING_BYTES", limit)
    assert deploy(Net(), torch.rand(2, 8, 4), dynamic_axes=AXES).report.status == "passed"
    assert (Reference not in calls[calls.index(Runtime) :]) is pytorch_first


@pytest.fixture
def requests(monkeypatch):
    """Have every file count as slow to load, and list what its runtime is asked."""
    monkeypatch.setattr(verification.Verification, "_weights_dwarf_activations", lambda *_: True)
    asked, send = [], Runtime._send
    monkeypatch.setattr(Runtime, "_send", lambda *args: asked.append(args[2]) or send(*args))
    return asked


def test_a_file_that_loads_in_the_background_is_loaded_once(deploy, requests):
    assert deploy(Net(), torch.rand(2, 8, 4), dynamic_axes=AXES).report.status == "passed"
    assert requests[:3] == ["warm_up", "open", "run"]


def test_a_failure_to_load_in_the_background_is_told(deploy, requests, monkeypatch):
    monkeypatch.setattr("onnx_ir.save", lambda model, path, **_: path.write_text("no model"))
    with pytest.raises(mmrewrite.ExportError, match="can't load the exported file"):
        deploy(Net(), torch.rand(2, 8, 4))
    assert requests.count("open") == 1
