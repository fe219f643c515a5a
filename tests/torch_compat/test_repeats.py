"""A repeated layer is worked out once, and gives the graph that working out each copy gives."""

import collections
import hashlib

import onnx_ir as ir
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.onnx._internal.exporter._building import OpRecorder

import mmrewrite
from mmrewrite.capture import forms
from mmrewrite.capture.locations import line_of_onnx_node
from mmrewrite.capture.speedups.switch import SPEEDUPS, without_speedups

REPEATS = [patch for patch in SPEEDUPS if patch.name.startswith("REPEATED")]


class Mixer(nn.Module):
    """Has views, sizes, a constant, a weight that is folded, and a weight that another has too."""

    def __init__(self, shared, shift=0.5):
        super().__init__()
        self.gain, self.own = nn.Parameter(torch.randn(8)), nn.Linear(8, 8)
        self.shared, self.shift = shared, shift

    def forward(self, x):
        batch, length, _ = x.shape
        heads = self.own(x * (1 + self.gain)).view(batch, length, 2, 4).transpose(1, 2)
        turned = torch.cat([-heads[..., 2:], heads[..., :2]], -1)
        mixed = F.scaled_dot_product_attention(heads, turned, heads).transpose(1, 2)
        return x + self.shared(mixed.reshape(batch, length, 8)).cummax(1).values + self.shift


class Writer(nn.Module):
    """Writes through a view, reads the view's base, and has a batch norm to fold."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8)
        self.norm.running_mean.normal_()

    def forward(self, x):
        y = self.norm(self.conv(x.mT))
        half = y[:, :4]
        half.mul_(2)
        return (y + half._base).mT.contiguous().tanh()


class Chooser(nn.Module):
    """Makes the same calls on both sides of a branch, and on sizes that follow the data."""

    def forward(self, x):
        x = x[:, :4].cos() if x.shape[1] > 4 else x[:, :4].cos() * 2
        return x + x[x > 0.5].sin().sum() / 50


def mixers(count):
    shared = nn.Linear(8, 8)
    return nn.Sequential(*(Mixer(shared, shift) for shift in [0.5] * (count - 1) + [0.25]))


def description(model):
    """Count the nodes by what they compute, their shapes and their lines, whatever their names."""
    digests = {value: value.name for value in model.graph.inputs}
    for value in model.graph.initializers.values():
        digests[value] = str(value.shape), hashlib.md5(value.const_value.tobytes()).hexdigest()
    nodes = collections.Counter()
    for node in model.graph:
        plain = [a for a in node.attributes.values() if a.type != ir.AttributeType.GRAPH]
        what = repr((node.op_type, plain, [digests.get(value) for value in node.inputs]))
        digest = hashlib.md5(what.encode()).hexdigest()
        digests.update((value, (digest, value.index())) for value in node.outputs)
        line = line_of_onnx_node(node)
        ranks = [value.shape and len(value.shape) for value in node.outputs]
        nodes[node.op_type, digest, str(ranks), str(line), line and line.module] += 1
    return nodes


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Export unchecked. Return the runner, the graph's description and each rule's calls."""
    captures, original = [], forms.Capture
    monkeypatch.setattr(forms, "Capture", lambda *args: captures.append(args) or original(*args))

    def run(model):
        folder, axes = tmp_path / str(len(captures)), [{0: "batch", 1: "length"}]
        example = (torch.randn(2, 5, 8),)
        mmrewrite.export(model.eval(), example, work_dir=folder, dynamic_axes=axes, check=False)
        _, plan, _, _, graph, *_ = captures[-1]
        calls = {record.name: record.calls for record in plan.report.fired()}
        return mmrewrite.load(folder), description(graph), calls

    return run


@pytest.mark.parametrize(
    "make",
    [
        lambda: mixers(4),
        lambda: nn.Sequential(*(Writer() for _ in range(4))),
        lambda: nn.Sequential(Chooser(), Chooser()),
    ],
    ids=["attention", "writes", "branches"],
)
def test_the_graph_its_lines_and_the_rules_counts_are_the_same(export, make):
    model = make()
    runner, *fast = export(model)
    with without_speedups(*REPEATS):
        _, *plain = export(model)
    assert fast == plain
    for shape in [(1, 1, 8), (3, 7, 8)]:
        x = torch.randn(shape)
        torch.testing.assert_close(runner(x), model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("owner", "step"), [(FakeTensorMode, "_cache_key"), (OpRecorder, "eval")])
def test_further_copies_of_a_layer_are_not_worked_out_again(export, monkeypatch, owner, step):
    calls, original = [], getattr(owner, step)
    monkeypatch.setattr(owner, step, lambda *args: calls.append(1) or original(*args))

    def work(layers):
        calls.clear()
        export(nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(8, 8), nn.GELU()))))
        return len(calls)

    assert 0 < work(9) == work(3)
