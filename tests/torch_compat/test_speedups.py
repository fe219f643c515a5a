"""With the speed-ups on and off, a file computes the same, and the check learns the same guards."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mmrewrite
from mmrewrite.capture import forms
from mmrewrite.capture.speedups import switch
from mmrewrite.capture.speedups.size_algebra import Prover
from mmrewrite.capture.speedups.switch import without_speedups
from mmrewrite.rewriters import gates

# Branches on sizes then stay guards, which are what the check probes.
KEEP_GUARDS = {"rewrite_config": {"disable": ["control_flow_on_sizes"]}}
GRID = [{"batch": n, "length": k} for n, k in itertools.product((1, 2, 5), range(8, 300))]


class Strided(nn.Module):
    """Pads as TensorFlow does, writes in place, and branches on what the strides leave."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(4, 4, 3, stride=2) for _ in range(2))
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        for conv in self.convs:
            missing = max(2 * math.ceil(x.shape[2] / 2) + 1 - x.shape[2], 0)
            x = self.norm(conv(F.pad(x, (missing // 2, missing - missing // 2)))).relu_()
        if x.shape[2] > 40:
            x = x * 2
        return x + 1 if x.shape[2] % 3 == 1 else x


class Windows(nn.Module):
    """Attends within windows, and has a test that always holds beside one that seldom fails."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4)

    def forward(self, x):
        batch, _, length = x.shape
        x = F.pad(x, (0, -length % 7))
        assert x.shape[2] >= length
        if x.shape[2] - length > 5:
            x = -x
        windows = self.norm(x.mT).reshape(batch, -1, 7, 4)
        scores = (windows @ windows.mT / 2).softmax(-1)
        return (scores @ windows).flatten(1, 2)[:, :length]


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Export unchecked. Return the loaded file, and the guards that the check would be given."""
    guards, numbers, original = [], itertools.count(), forms.Capture
    monkeypatch.setattr(forms, "Capture", lambda *args: guards.append(args[2]) or original(*args))

    def run(model):
        folder, axes = tmp_path / str(next(numbers)), [{0: "batch", 2: "length"}]
        options = {"work_dir": folder, "dynamic_axes": axes, "cfg": KEEP_GUARDS, "check": False}
        mmrewrite.export(model, (torch.randn(2, 4, 45),), **options)
        return mmrewrite.load(folder), guards[-1]

    return run


def allowed(guards):
    """The sizes at which all guards hold, and those at which the model's own branches do.

    The guards' texts may differ, as the speed-ups shorten formulas and drop what they can prove.
    """
    branches = [guard for guard in guards if guard.is_branch]
    return [[s for s in GRID if all(g.holds(s) for g in some)] for some in (guards, branches)]


@pytest.mark.parametrize("kind", [Strided, Windows])
def test_results_and_guards_are_the_same_without_speedups(export, kind):
    model = kind().eval()
    fast, fast_guards = export(model)
    with without_speedups():
        plain, plain_guards = export(model)
    assert allowed(fast_guards) == allowed(plain_guards)
    within, _ = allowed(fast_guards)
    assert 20 < len(within) < len(GRID)
    for sizes in within[:: len(within) // 8]:
        x = torch.randn(sizes["batch"], 4, sizes["length"])
        torch.testing.assert_close(fast(x), plain(x))
        torch.testing.assert_close(fast(x), model(x))


@pytest.mark.parametrize(("kind", "bound"), [(Strided, 40), (Windows, 5)])
def test_the_comparison_notices_a_guard_that_the_prover_drops(export, monkeypatch, kind, bound):
    _, guards = export(kind().eval())
    sound = Prover._compare

    def unsound(prover, relation, a, b):
        return False if (relation, b) == (">", bound) else sound(prover, relation, a, b)

    monkeypatch.setattr(Prover, "_compare", unsound)
    _, fewer = export(kind().eval())
    for right, wrong in zip(allowed(guards), allowed(fewer), strict=True):
        assert len(wrong) > len(right)


def speedups_during(deploy):
    method = torch.fx.experimental.sym_node.SymNode.add
    seen = []
    deploy(lambda x: seen.append(gates.behind(str(id(method)))) or -x, torch.ones(2), check=False)
    return any(seen)


def test_the_switches(deploy, monkeypatch):
    assert speedups_during(deploy)
    with without_speedups():
        assert not speedups_during(deploy)
    monkeypatch.setenv(switch.VARIABLE, "0")
    assert not speedups_during(deploy)
    monkeypatch.setenv(switch.VARIABLE, "no")
    with pytest.raises(mmrewrite.ConfigError, match="MMREWRITE_SPEEDUPS must be 0"):
        speedups_during(deploy)
